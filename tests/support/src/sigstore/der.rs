//! As much of DER as certificates and timestamps need.

use std::time::Duration;

pub const INTEGER: u8 = 0x02;
pub const SET: u8 = 0x31;
/// `[0]`, constructed.
pub const CONTEXT: u8 = 0xa0;

pub fn tagged(tag: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    let content = content.as_ref();
    let header = match u16::try_from(content.len()).unwrap().to_be_bytes() {
        [0, low @ ..0x80] => vec![tag, low],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [&header, content].concat()
}

pub fn sequence(items: &[Vec<u8>]) -> Vec<u8> {
    tagged(0x30, items.concat())
}

/// Below 128.
pub fn integer(value: u8) -> Vec<u8> {
    tagged(INTEGER, [value])
}

pub fn truth() -> Vec<u8> {
    tagged(0x01, [0xff])
}

pub fn bits(unused: u8, bytes: &[u8]) -> Vec<u8> {
    tagged(0x03, [&[unused], bytes].concat())
}

pub fn octets(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    tagged(0x04, bytes)
}

pub fn text(text: &str) -> Vec<u8> {
    tagged(0x0c, text)
}

pub fn oid(dotted: &str) -> Vec<u8> {
    let mut arcs: Vec<u32> = dotted.split('.').map(|arc| arc.parse().unwrap()).collect();
    arcs[1] += 40 * arcs[0];
    let base128 = |&arc: &u32| {
        let places = (0..5).rev().filter(move |&place| place == 0 || arc >> (7 * place) > 0);
        places.map(move |place| (arc >> (7 * place)) as u8 & 0x7f | if place > 0 { 0x80 } else { 0 })
    };
    tagged(0x06, arcs[1..].iter().flat_map(base128).collect::<Vec<_>>())
}

fn digits(seconds: u64) -> String {
    let time = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds);
    let rest = [time.month().into(), time.day(), time.hour(), time.minute(), time.second()];
    format!("{}{}Z", time.year(), rest.map(|it| format!("{it:02}")).concat())
}

pub fn utc_time(seconds: u64) -> Vec<u8> {
    tagged(0x17, &digits(seconds)[2..])
}

pub fn generalized_time(seconds: u64) -> Vec<u8> {
    tagged(0x18, digits(seconds))
}

/// The items of a sequence that is shorter than 128 bytes.
pub fn items(sequence: &[u8]) -> Vec<Vec<u8>> {
    assert!(sequence[1] < 0x80, "the sequence is too long");
    let mut rest = &sequence[2..];
    std::iter::from_fn(|| rest.split_off(..2 + usize::from(*rest.get(1)?)).map(Vec::from)).collect()
}
