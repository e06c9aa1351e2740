//! Memory for idle keep-alive connections, over plain HTTP. Each connection fetches a cached manifest and stays
//! open. Memory is the proportional set size, which leaves out the kernel's socket buffers. Afterwards every
//! connection asks for `/v2/`, to show that the server had kept them all.

use futures_util::{StreamExt, stream};
use testkit::Image;

use crate::client::{TAG, block_on};
use crate::contender::{Field, PROXIES, Setup};
use crate::report::Row;
use crate::rounds::medians;
use crate::upstream::{Link, Upstream};

/// Few enough that no listen queue overflows.
const AT_ONCE: usize = 64;

pub fn run(field: &Field) -> Vec<Row> {
    let image = Image::small("connections");
    let upstream = Upstream::start(Link::default(), [(TAG, &image)]);
    let measure = |(count, label)| {
        let [memory] = medians(&field.among(PROXIES), 1, |contender| {
            let server = field.start(contender, &upstream, Setup { connections: count, ..Setup::default() });
            server.warm(&upstream, &image);
            let get = server.client.get_manifest(&image.manifest);
            let open = async |_| {
                let mut connection = server.client.connect().await;
                connection.fetch(&get).await;
                connection
            };
            block_on(async {
                let connections: Vec<_> = stream::iter(0..count).map(open).buffered(AT_ONCE).collect().await;
                let memory = server.usage().proportional_memory();
                stream::iter(connections)
                    .for_each_concurrent(AT_ONCE, async |mut connection| {
                        server.client.ping(&mut connection).await
                    })
                    .await;
                [memory]
            })
        });
        Row::new(format!("{label} idle connections: memory"), "MiB", memory)
    };
    [(1_000, "1,000"), (10_000, "10,000")].map(measure).into()
}
