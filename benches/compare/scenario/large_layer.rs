//! One client asks an empty cache for a 2 GiB layer, and the upstream sends as fast as it can. Memory must not
//! grow with the layer. Of the caches, nginx does not verify what it stores.

use super::{GIB, TWO_GIB_IMAGE};
use crate::client::TAG;
use crate::contender::{Field, PROXIES, Setup};
use crate::report::Row;
use crate::rounds::{medians, ready_page_cache, seconds};
use crate::upstream::{Link, Upstream};

pub fn run(field: &Field) -> Vec<Row> {
    let image = &*TWO_GIB_IMAGE;
    // The first time is slow, and should not use up a contender's time.
    ready_page_cache(2 * GIB);
    let [time, cpu, memory] = medians(&field.among(PROXIES), 3, |contender| {
        ready_page_cache(2 * GIB);
        let upstream = Upstream::start(Link::default(), [(TAG, image)]);
        let server = field.start(contender, &upstream, Setup::default());
        let time = seconds(|| server.download(&image.layers[0]));
        [time, server.usage().cpu(), server.usage().peak_memory()]
    });
    vec![
        Row::new("Cold 2 GiB layer, unlimited link", "s", time),
        Row::new("Cold 2 GiB layer: CPU", "s", cpu),
        Row::new("Cold 2 GiB layer: peak memory", "MiB", memory).at_most(40.0),
    ]
}
