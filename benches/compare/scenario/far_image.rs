//! One client pulls an image of twelve 1 MiB layers through an empty cache, from an upstream that is a 100 ms
//! round trip away. Opening a connection to it costs one more round trip, and bandwidth is not limited.
//!
//! The client does as a runtime does: HEAD for the tag, the manifest by digest, the config, and then the layers
//! in order, three at a time, over connections that it keeps open.

use std::cell::RefCell;
use std::time::Duration;

use futures_util::future::join3;
use testkit::{Image, MIB};

use crate::client::{Client, Connection, TAG, block_on};
use crate::contender::Contender::Direct;
use crate::contender::{Field, Setup};
use crate::report::Row;
use crate::rounds::{medians, ready_page_cache, seconds};
use crate::upstream::{Link, Upstream};

pub fn run(field: &Field) -> Vec<Row> {
    let image = Image::seeded("far image", &[MIB; 12]);
    let link = Link { round_trip: Duration::from_millis(100), ..Link::default() };
    let [time] = medians(&field.contenders, 3, |contender| {
        ready_page_cache(12 * MIB);
        let upstream = Upstream::start(link, [(TAG, &image)]);
        let server = field.start(contender, &upstream, Setup::default());
        [seconds(|| block_on(pull(&server.client, &image)))]
    });
    vec![
        Row::new("Cold image of twelve 1 MiB layers, 100 ms away, 3 at a time", "s", time)
            .against(Direct)
            .at_most(0.75),
    ]
}

async fn pull(client: &Client, image: &Image) {
    let mut first = client.connect().await;
    client.resolve(&mut first, &image.manifest).await;
    first.fetch(&client.get_manifest(&image.manifest)).await;
    first.fetch(&client.get_blob(&image.config)).await;

    let queue = RefCell::new(image.layers.iter());
    let next_layer = || queue.borrow_mut().next();
    let drain = async |mut connection: Connection| {
        while let Some(layer) = next_layer() {
            connection.fetch(&client.get_blob(layer)).await;
        }
    };
    join3(drain(first), drain(client.connect().await), drain(client.connect().await)).await;
}
