//! Reading a server's `/metrics`.

use crate::{Pullgate, wait_until};

impl Pullgate {
    /// Every series, without the prefix of its name.
    pub fn samples(&self) -> Vec<(String, f64)> {
        let text = String::from_utf8(self.get("/metrics").has_status(200).body).unwrap();
        let samples = text.lines().filter_map(|line| line.strip_prefix("pullgate_")?.rsplit_once(' '));
        samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect()
    }

    /// Adds up the samples that fit `selector`: a name without its prefix, and then any `label="value"`.
    pub fn metric(&self, selector: &str) -> f64 {
        let fits =
            |series: &str| selector.split(' ').all(|word| series.split(['{', ',', '}']).any(|it| it == word));
        self.samples().into_iter().filter(|(series, _)| fits(series)).map(|(_, value)| value).sum()
    }

    /// A request is counted when its reply has been sent, which the client may notice first.
    #[track_caller]
    pub fn wait_for_metric(&self, selector: &str, value: usize) {
        wait_until(&format!("{selector} to be {value}"), || self.metric(selector) == value as f64);
    }
}
