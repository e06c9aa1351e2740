//! Image lists, inventories and archives.

use std::io::Read;

use crate::images::{Inventory, layout_entries, name_for, parse_list, read_archive};
use crate::oci::{Algorithm, Digest, ImageName, Platform};

/// Whatever is found in a list reads the same when it is written as one.
pub fn list(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let names = |text: &str| {
        let list = parse_list(text, std::path::Path::new("")).ok()?;
        Some(list.images().map(ToString::to_string).collect::<Vec<_>>())
    };
    // Such a name would be taken for a key.
    let is_key = |name: &String| ["kind:", "apiversion:"].iter().any(|key| name.starts_with(key));
    if let Some(images) = names(&text).filter(|images| !images.iter().any(is_key)) {
        assert_eq!(names(&images.join("\n")), Some(images));
    }
    if let Ok(platform) = text.parse::<Platform>() {
        assert_eq!(platform.to_string().parse(), Ok(platform));
    }
}

pub fn inventory(bytes: &[u8]) {
    if let Ok(inventory) = Inventory::parse(&String::from_utf8_lossy(bytes)) {
        assert_eq!(Inventory::parse(&inventory.to_string()).unwrap(), inventory);
    }
}

/// An archive yields no more than it holds, no wrong content goes unnoticed, and its names are valid.
pub fn archive(bytes: &[u8]) {
    let (mut total, mut wrong) = (0, Vec::new());
    let contents = read_archive(bytes, &mut |entry: &mut dyn Read, claimed| {
        let mut content = Vec::new();
        total += entry.read_to_end(&mut content)?;
        let found = Digest::of(claimed.map_or(Algorithm::Sha256, Digest::algorithm), &content);
        wrong.extend(claimed.filter(|claimed| **claimed != found).cloned());
        Ok(found)
    });
    assert!(total <= bytes.len() && wrong.iter().all(|digest| contents.damaged.contains(digest)));
    for entry in layout_entries(&contents).unwrap_or_default() {
        if let Ok((name, _)) =
            entry.digest.and_then(|digest| name_for(&entry.label, &digest, Some("r.test/a")))
        {
            assert_eq!(name.to_string().parse::<ImageName>(), Ok(name));
        }
    }
}
