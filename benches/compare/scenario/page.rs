//! The status page of a server with 10,000 pushed images, 100 in each of 100 repositories, right after its start.

use testkit::{Image, Launch, wait_until};

use crate::contender::Contender::Pullgate;
use crate::contender::Field;
use crate::report::Row;
use crate::rounds::{Figures, quantile, seconds};

pub fn run(field: &Field) -> Vec<Row> {
    let mut gate = Launch::new(&field.binary).start();
    std::thread::scope(|scope| {
        for first in 0..4 {
            let client = gate.client();
            scope.spawn(move || {
                for number in (first..10_000).step_by(4) {
                    let (repository, image) =
                        (format!("team/app-{}", number / 100), Image::seeded(&number.to_string(), &[1]));
                    client.repo(&repository).push(&format!("build-{number}"), &image);
                }
            });
        }
    });
    gate.stop();
    gate.restart();
    let load =
        |query: &str, word: &str| 1000.0 * seconds(|| gate.get(query).has_status(200).mentions(&[word]));
    let first = load("/", "of 100");
    let sizes = first / 1000.0
        + seconds(|| {
            wait_until("the sizes", || !String::from_utf8_lossy(&gate.get("/").body).contains("Counting"))
        });
    let median = |query, word| quantile((0..21).map(|_| load(query, word)).collect(), 0.5);
    let row = |work: &str, unit, figure| {
        Row::new(format!("10,000 images: {work}"), unit, Figures::from([(Pullgate, figure)]))
    };
    vec![
        row("the first page", "ms", first).at_most(1000.0),
        row("until it shows what takes the space", "s", sizes),
        row("a search", "ms", median("/?q=build-9999", "team/app-99")).at_most(100.0),
        row("a page of 50 tags", "ms", median("/?repository=team/app-42", "build-4200")).at_most(100.0),
        row(
            "`ls --pushed`",
            "s",
            seconds(|| assert_eq!(gate.launch().run("ls --pushed").lines().count(), 10_001)),
        ),
    ]
}
