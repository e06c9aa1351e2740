//! Replicas over MinIO, which runs on the same cores and disk as everything else.
//!
//! The hits are those of `hits`, from a replica whose disk is warm. For the rest, a replica with an empty disk
//! serves a layer that only the bucket has, and so also hashes and stores it. The direct figure is that of
//! the same object straight from MinIO.

use testkit::real::{Minio, Prefix};
use testkit::{Image, Launch, MIB, wait_until};

use super::hits;
use crate::client::{Client, TAG, block_on};
use crate::contender::Contender::{Direct, Pullgate};
use crate::contender::{Field, Server};
use crate::report::Row;
use crate::rounds::{medians, ready_page_cache, seconds};
use crate::upstream::{Link, Upstream};

const LAYER_MIB: usize = 512;

pub fn run(field: &Field) -> Vec<Row> {
    let minio = Minio::start();
    let image = Image::seeded("bucket", &[LAYER_MIB * MIB]);
    let mut rows = hits::of_replica(field, &minio.prefix());
    rows.extend(from_bucket(field, &minio.prefix(), &image));
    rows.extend(push(field, &minio, &image));
    rows
}

fn from_bucket(field: &Field, bucket: &Prefix, image: &Image) -> [Row; 2] {
    let (layer, upstream) = (&image.layers[0], Upstream::start(Link::default(), [(TAG, image)]));
    let replica = || Server::pullgate(bucket.attach(field.pullgate(&upstream)));
    let (first, name) = (replica(), layer.digest.replace(':', "-"));
    first.download(layer);
    wait_until("the layer to reach the bucket", || !bucket.list(&format!("cache/links/{name}")).is_empty());
    drop(first);

    let [rate, mut memory] = medians(&field.among(&[Pullgate, Direct]), 5, |contender| {
        ready_page_cache(layer.size());
        let (time, memory) = upstream.unused_by(|| {
            if contender == Direct {
                let client = Client::plain(bucket.server);
                let get = client.get_path(&bucket.path(&format!("cache/blobs/{name}")), layer);
                return (seconds(|| block_on(client.fetch(&get))), 0.0);
            }
            let server = replica();
            (seconds(|| server.download(layer)), server.usage().peak_memory())
        });
        [LAYER_MIB as f64 / time, memory]
    });
    memory.remove(&Direct);
    [
        Row::new("A 512 MiB layer from the bucket (direct: from MinIO)", "MiB/s", rate).against(Direct),
        Row::new("A 512 MiB layer from the bucket: peak memory", "MiB", memory),
    ]
}

fn push(field: &Field, minio: &Minio, image: &Image) -> [Row; 2] {
    let [rate, memory] = medians(&field.among(&[Pullgate]), 3, |_| {
        ready_page_cache(2 * LAYER_MIB * MIB);
        let bucket = minio.prefix();
        let replica = || Server::pullgate(bucket.attach(Launch::new(&field.binary)));
        let server = replica();
        let time = seconds(|| block_on(server.client.push(image)));
        let other = replica();
        block_on(other.client.fetch(&other.client.get_pushed(&image.layers[0])));
        [LAYER_MIB as f64 / time, server.usage().peak_memory()]
    });
    [
        Row::new("Push of a 512 MiB layer into the bucket", "MiB/s", rate),
        Row::new("Push of a 512 MiB layer into the bucket: peak memory", "MiB", memory),
    ]
}
