//! One client pushes an image with a 2 GiB layer into an empty store. The time runs until the manifest is
//! acknowledged, so it includes whatever the server syncs. The layer is then read back and compared.
//!
//! `docker-registry` runs as a plain registry here, since its proxy mode takes no pushes. Neither does nginx.

use super::{GIB, TWO_GIB_IMAGE};
use crate::client::block_on;
use crate::contender::Contender::{DockerRegistry, Pullgate};
use crate::contender::Field;
use crate::report::Row;
use crate::rounds::{medians, ready_page_cache, seconds};

pub fn run(field: &Field) -> Vec<Row> {
    let image = &*TWO_GIB_IMAGE;
    // The first time is slow, and should not use up a contender's time.
    ready_page_cache(2 * GIB);
    let [time, cpu, memory] = medians(&field.among(&[Pullgate, DockerRegistry]), 3, |contender| {
        ready_page_cache(2 * GIB);
        let server = field.start_without_upstream(contender);
        let time = seconds(|| block_on(server.client.push(image)));
        let figures = [time, server.usage().cpu(), server.usage().peak_memory()];
        block_on(server.client.fetch(&server.client.get_pushed(&image.layers[0])));
        figures
    });
    vec![
        Row::new("Push of a 2 GiB layer", "s", time).against(DockerRegistry),
        Row::new("Push of a 2 GiB layer: CPU", "s", cpu).against(DockerRegistry),
        Row::new("Push of a 2 GiB layer: peak memory", "MiB", memory),
    ]
}
