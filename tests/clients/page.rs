//! The status page, and the guard against other sites, in headless Chromium.

mod browser;

use serde_json::json;
use testkit::real::Sandbox;
use testkit::{Blob, FakeRegistry, Image, Index, MIB, Pullgate, Reply, assert_mentions};

use self::browser::Browser;
use crate::support::{mirrors_yaml, pullgate};

struct Site {
    gate: Pullgate,
    upstream: FakeRegistry,
    sandbox: Sandbox,
}

impl Site {
    /// `rancher/pause:3.6` has been pulled through a rewrite.
    fn start() -> Self {
        let (sandbox, upstream, image) = (Sandbox::enter(), FakeRegistry::start(), Image::small("pause"));
        upstream.add_image("internal/rancher/pause", "3.6", &image);
        let file =
            mirrors_yaml(&["docker.io"], &upstream.url("")).replace("]}", "], rewrite: {'^': internal/}}");
        let gate = pullgate().registries(file).args(["--log-level", "debug"]).start();
        gate.repo("rancher/pause").pull("3.6", &image);
        Self { gate, upstream, sandbox }
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.gate.addr())
    }

    /// The document once its scripts have had five seconds, and what it wrote to the console.
    fn browse(&self, url: &str, options: &str) -> (String, String) {
        // Chromium's own sandbox does not work for root.
        let fixed =
            "--headless --no-sandbox --disable-gpu --enable-logging=stderr --virtual-time-budget=5000";
        let output =
            self.sandbox.command(&format!("chromium {fixed} --dump-dom {options} {url}")).output().unwrap();
        let [document, log] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        assert!(output.status.success(), "{log}");
        (document, log.lines().filter(|line| line.contains(":CONSOLE")).collect())
    }
}

#[test]
fn the_page_keeps_itself_current_without_errors_and_runs_no_foreign_markup() {
    let site = Site::start();
    let markup = "<img id=injected src=x>";
    site.upstream
        .answer("other", Reply::json(500, &json!({ "errors": [{ "code": "DENIED", "message": markup }] })));
    site.gate.repo("team/other").ns("docker.io").manifest("1").is_error(503);

    let (document, console) = site.browse(&site.url("/?q=pause"), "");
    assert_eq!(console, "");
    assert_mentions(
        &document,
        &["docker.io/rancher/pause", "internal/rancher/pause", "<code>3.6", "&lt;img id=injected"],
    );
    assert!(!document.contains("<img"), "{document}");
    assert_mentions(&document, &[r#"id="lost" class="alert" hidden"#]);
    testkit::wait_until("the page to have been fetched again", || {
        site.gate.log().matches("path=/ ").count() > 1
    });
}

#[test]
fn the_page_is_light_or_dark_as_the_browser_prefers() {
    let site = Site::start();
    let [dark, light] = [0, 1].map(|scheme| {
        let options = format!("--blink-settings=preferredColorScheme={scheme} --screenshot=page.png");
        site.browse(&site.url("/"), &options);
        first_pixel(&std::fs::read(site.sandbox.path("page.png")).unwrap())
    });
    assert!(
        dark.iter().all(|&level| level < 64) && light.iter().all(|&level| level > 192),
        "{dark:?} {light:?}"
    );
}

/// No PNG filter changes the first pixel, which follows the row's filter byte.
fn first_pixel(png: &[u8]) -> [u8; 3] {
    let data = png.windows(4).position(|bytes| bytes == b"IDAT").unwrap() + 4;
    let mut start = [0; 4];
    std::io::Read::read_exact(&mut flate2::read::ZlibDecoder::new(&png[data..]), &mut start).unwrap();
    [start[1], start[2], start[3]]
}

#[test]
fn a_page_from_another_site_can_neither_push_nor_pull() {
    let (site, other, blob) =
        (Site::start(), FakeRegistry::start_on([127, 0, 0, 2]), Blob::new("text/plain", "x"));
    let push = site.url(&format!("/v2/dev/mine/blobs/uploads/?digest={}", blob.digest));
    let pull = site.url("/v2/rancher/pause/manifests/from-afar");
    let script = format!(
        "fetch('{push}', {{method: 'POST', mode: 'no-cors', body: 'x'}}); new Image().src = '{pull}'"
    );
    other.answer("", Reply::with_content(200, "text/html", format!("<script>{script}</script>")));
    site.browse(&other.url("/"), "");
    site.gate.wait_for_log(&["method=POST", "status=403"]);
    site.gate.wait_for_log(&["from-afar", "status=403"]);
    site.gate.repo("dev/mine").head_blob(&blob).has_status(404);
    assert_eq!(site.upstream.count("from-afar"), 0);
}

/// `PULLGATE_SCREENSHOTS` names a directory for pictures of each view. The README's is `list-1100-light.png`.
#[test]
fn images_can_be_searched_opened_and_copied_and_every_view_fits_a_phone() {
    let site = Site::start();
    let (app, index) = (site.gate.repo("shop/checkout"), Index::seeded("release", &["amd64", "arm64"]));
    for number in 0..4 {
        app.push("dev", &Image::seeded(&number.to_string(), &[3 * MIB]));
    }
    index.images.iter().for_each(|image| drop(app.push_by_digest(image)));
    app.put_manifest("1.4.0", &index.manifest).has_status(201);
    app.push_by_digest(&Image::referring_to(
        &index.manifest,
        "application/vnd.dev.sigstore.bundle.v0.3+json",
    ));
    for (name, tag, size) in
        [("library/nginx", "1.27", 9), ("library/postgres", "17", 21), ("library/redis", "8", 5)]
    {
        let image = Image::seeded(name, &[size * MIB]);
        site.upstream.add_image(&format!("internal/{name}"), tag, &image);
        (0..3).for_each(|_| site.gate.repo(name).ns("docker.io").pull(tag, &image));
    }
    app.pull_index("1.4.0", &index);

    let mut browser = Browser::start(&site.sandbox);
    let look = |browser: &mut Browser, view: &str| {
        for (width, scheme) in [(400, "dark"), (800, "light"), (1100, "light")] {
            browser.resize(width, scheme);
            let overflowing = "[...document.querySelectorAll('html, section')].filter(it => it.scrollWidth > it.clientWidth)";
            assert_eq!(
                browser.evaluate(&format!("{overflowing}.map(it => it.innerText)")),
                json!([]),
                "{width}"
            );
            if let Ok(directory) = std::env::var("PULLGATE_SCREENSHOTS") {
                std::fs::create_dir_all(&directory).unwrap();
                std::fs::write(format!("{directory}/{view}-{width}-{scheme}.png"), browser.screenshot())
                    .unwrap();
            }
        }
    };
    browser.call("Page.navigate", json!({"url": site.url("/")}));
    browser.wait_for_text("#largest", "shop/checkout");
    look(&mut browser, "list");

    let long = format!("{}/{}", "a".repeat(100), "b".repeat(100));
    site.gate.repo(&long).push(&"c".repeat(128), &Image::small("long"));
    site.gate.repo(&long).manifest("absent").has_status(404);
    browser.wait_for_text("#images", &long);
    look(&mut browser, "long");

    browser.evaluate("document.getElementById('search').focus()");
    browser.call("Input.insertText", json!({"text": "CHECK"}));
    testkit::wait_until("the search", || {
        browser.evaluate("document.querySelectorAll('#images tr').length") == 1
    });
    browser.evaluate("document.querySelector('#images a').click()");
    browser.wait_for_text("#images", "linux/arm64");
    browser.wait_for_text("#images", "signed");
    look(&mut browser, "tags");

    browser.evaluate(
        "document.querySelector('.copy button').click(); document.getElementById('search').select()",
    );
    browser.call("Input.dispatchKeyEvent", json!({"type": "keyDown", "commands": ["paste"]}));
    let pasted = browser.evaluate("document.getElementById('search').value");
    assert_eq!(pasted, format!("{}/shop/checkout:1.4.0", site.gate.addr()));
}
