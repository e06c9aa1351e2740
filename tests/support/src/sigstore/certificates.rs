//! Certificates as Fulcio issues them. They are put together by hand, since an SCT signs a part of one.

use std::ops::Range;

use super::Key;
use super::der::{self, bits, integer, octets, oid, sequence, tagged, text};

/// From 2020 to 2049.
const ALWAYS: Range<u64> = 1_577_836_800..2_493_072_000;
/// In seconds.
const LEAF_LIFETIME: u64 = 600;

/// A key with its certificate.
pub struct Authority {
    pub key: Key,
    pub certificate: Vec<u8>,
    name: &'static str,
}

pub fn ecdsa_with_sha256() -> Vec<u8> {
    sequence(&[oid("1.2.840.10045.4.3.2")])
}

fn name(common_name: &str) -> Vec<u8> {
    sequence(&[tagged(der::SET, sequence(&[oid("2.5.4.3"), text(common_name)]))])
}

fn extension(id: &str, is_critical: bool, value: Vec<u8>) -> Vec<u8> {
    sequence(&[oid(id), if is_critical { der::truth() } else { Vec::new() }, octets(value)])
}

fn for_ca() -> [Vec<u8>; 2] {
    [extension("2.5.29.15", true, bits(1, &[0x06])), extension("2.5.29.19", true, sequence(&[der::truth()]))]
}

fn for_signing(purpose: &str, is_critical: bool) -> [Vec<u8>; 2] {
    let purposes = sequence(&[oid(purpose)]);
    [extension("2.5.29.15", true, bits(7, &[0x80])), extension("2.5.29.37", is_critical, purposes)]
}

/// With its length before it, as in TLS.
fn prefixed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

impl Authority {
    pub fn root(own_name: &'static str) -> Self {
        let root = Self { key: Key::generate(), certificate: Vec::new(), name: own_name };
        let certificate = root.seal(root.body(name(own_name), &root.key.spki(), ALWAYS, &for_ca()));
        Self { certificate, ..root }
    }

    pub fn intermediate(&self, name: &'static str) -> Self {
        self.child(name, &for_ca())
    }

    pub fn timestamper(&self, name: &'static str) -> Self {
        self.child(name, &for_signing("1.3.6.1.5.5.7.3.8", true))
    }

    fn child(&self, own_name: &'static str, extensions: &[Vec<u8>]) -> Self {
        let key = Key::generate();
        let certificate = self.seal(self.body(name(own_name), &key.spki(), ALWAYS, extensions));
        Self { key, certificate, name: own_name }
    }

    /// How CMS refers to a certificate from this authority.
    pub fn issuer_and_serial(&self) -> Vec<u8> {
        sequence(&[name(self.name), integer(1)])
    }

    /// `subject` is a URI or an email address. The certificate embeds the promise of `ct_log`.
    pub fn issue(&self, spki: &[u8], issuer: &str, subject: &str, at: u64, ct_log: &Key) -> Vec<u8> {
        let name_kind = if subject.contains("://") { 0x86 } else { 0x81 };
        let mut extensions = Vec::from(for_signing("1.3.6.1.5.5.7.3.3", false));
        extensions.extend([
            extension("2.5.29.17", true, sequence(&[tagged(name_kind, subject)])),
            extension("1.3.6.1.4.1.57264.1.1", false, issuer.into()),
            extension("1.3.6.1.4.1.57264.1.8", false, text(issuer)),
        ]);
        let body =
            |extensions: &[Vec<u8>]| self.body(sequence(&[]), spki, at..at + LEAF_LIFETIME, extensions);

        // RFC 6962, section 3.2.
        let (time, precertificate) = ((at * 1000).to_be_bytes(), prefixed(&body(&extensions)));
        let signed = [&[0, 0][..], &time, &[0, 1], &self.key.id(), &[0], &precertificate, &[0, 0]].concat();
        let signature = prefixed(&ct_log.sign_bytes(signed));
        let sct = [&[0][..], &ct_log.id(), &time, &[0, 0], &[4, 3], &signature].concat();
        extensions.push(extension("1.3.6.1.4.1.11129.2.4.2", false, octets(prefixed(&prefixed(&sct)))));
        self.seal(body(&extensions))
    }

    fn body(&self, subject: Vec<u8>, spki: &[u8], life: Range<u64>, extensions: &[Vec<u8>]) -> Vec<u8> {
        sequence(&[
            tagged(der::CONTEXT, integer(2)),
            integer(1),
            ecdsa_with_sha256(),
            name(self.name),
            sequence(&[der::utc_time(life.start), der::utc_time(life.end)]),
            subject,
            spki.into(),
            tagged(der::CONTEXT + 3, sequence(extensions)),
        ])
    }

    fn seal(&self, body: Vec<u8>) -> Vec<u8> {
        let signature = bits(0, &self.key.sign_bytes(&body));
        sequence(&[body, ecdsa_with_sha256(), signature])
    }
}
