//! A binary range coder with adaptive probabilities. A choice that is nearly always the same costs nearly nothing.

/// The chance of `true`, in 65,536ths, and how often it has been used.
#[derive(Clone, Copy)]
pub struct Probability(u16, u8);

/// It follows about this many of the latest choices.
const MEMORY: u8 = 250;

impl Probability {
    pub const EVEN: Self = Self(1 << 15, 0);

    #[inline]
    fn learn(&mut self, choice: bool) {
        let (chance, target) = (i32::from(self.0), if choice { 65_535 } else { 1 });
        *self = Self((chance + (target - chance) / (i32::from(self.1) + 2)) as u16, MEMORY.min(self.1 + 1));
    }
}

/// Both directions share one description of the choices. An encoder writes `choice`, and a decoder ignores it.
pub trait Coder {
    fn code(&mut self, probability: &mut Probability, choice: bool) -> bool;
}

struct Interval {
    low: u32,
    high: u32,
}

impl Interval {
    const WHOLE: Self = Self { low: 0, high: u32::MAX };

    /// The last value that stands for `true`.
    #[inline]
    fn middle(&self, probability: Probability) -> u32 {
        self.low + ((u64::from(self.high - self.low) * u64::from(probability.0)) >> 16) as u32
    }

    /// Calls `shift` with each leading byte that is settled by this.
    #[inline]
    fn narrow(&mut self, probability: &mut Probability, choice: bool, mut shift: impl FnMut(u8)) {
        let middle = self.middle(*probability);
        (self.low, self.high) = if choice { (self.low, middle) } else { (middle + 1, self.high) };
        probability.learn(choice);
        while (self.low ^ self.high) >> 24 == 0 {
            shift((self.low >> 24) as u8);
            (self.low, self.high) = (self.low << 8, self.high << 8 | 0xff);
        }
    }
}

pub struct Encoder(Interval, Vec<u8>);

impl Encoder {
    pub fn new() -> Self {
        Self(Interval::WHOLE, Vec::new())
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.1.extend(self.0.low.to_be_bytes());
        self.1
    }
}

impl Coder for Encoder {
    #[inline]
    fn code(&mut self, probability: &mut Probability, choice: bool) -> bool {
        self.0.narrow(probability, choice, |byte| self.1.push(byte));
        choice
    }
}

/// Reads zeros past the end.
pub struct Decoder<'a> {
    interval: Interval,
    value: u32,
    input: &'a [u8],
}

impl<'a> Decoder<'a> {
    pub fn new(mut input: &'a [u8]) -> Self {
        let value = u32::from_be_bytes([(); 4].map(|()| input.split_off_first().copied().unwrap_or(0)));
        Self { interval: Interval::WHOLE, value, input }
    }
}

impl Coder for Decoder<'_> {
    #[inline]
    fn code(&mut self, probability: &mut Probability, _: bool) -> bool {
        let choice = self.value <= self.interval.middle(*probability);
        let shift =
            |_| self.value = self.value << 8 | u32::from(self.input.split_off_first().copied().unwrap_or(0));
        self.interval.narrow(probability, choice, shift);
        choice
    }
}
