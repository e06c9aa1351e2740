//! A timestamp authority, by RFC 3161.

use super::certificates::{Authority, ecdsa_with_sha256};
use super::der::{self, CONTEXT, SET, integer, octets, oid, sequence, tagged};
use super::hash;

const TST_INFO: &str = "1.2.840.113549.1.9.16.1.4";

pub struct Timestamper {
    pub root: Authority,
    pub leaf: Authority,
}

fn sha256() -> Vec<u8> {
    sequence(&[oid("2.16.840.1.101.3.4.2.1")])
}

impl Timestamper {
    pub fn generate() -> Self {
        let root = Authority::root("timestamps.test root");
        Self { leaf: root.timestamper("timestamps.test"), root }
    }

    pub fn stamp(&self, message: &[u8], at: u64) -> Vec<u8> {
        self.answer(&sequence(&[integer(1), sequence(&[sha256(), octets(hash(message))])]), at)
    }

    pub fn answer(&self, request: &[u8], at: u64) -> Vec<u8> {
        let request = der::items(request);
        let nonce = request[2..].iter().find(|it| it[0] == der::INTEGER).cloned().unwrap_or_default();
        let (policy, imprint) = (oid("1.3.6.1.4.1.57264.2"), request[1].clone());
        let info = sequence(&[integer(1), policy, imprint, integer(1), der::generalized_time(at), nonce]);

        let attribute = |id, value| sequence(&[oid(id), tagged(SET, value)]);
        let certificate_id = sequence(&[sequence(&[sequence(&[octets(hash(&self.leaf.certificate))])])]);
        let attributes = [
            attribute("1.2.840.113549.1.9.3", oid(TST_INFO)),
            attribute("1.2.840.113549.1.9.4", octets(hash(&info))),
            attribute("1.2.840.113549.1.9.16.2.47", certificate_id),
        ]
        .concat();
        let signer = sequence(&[
            integer(1),
            self.root.issuer_and_serial(),
            sha256(),
            tagged(CONTEXT, &attributes),
            ecdsa_with_sha256(),
            octets(self.leaf.key.sign_bytes(tagged(SET, &attributes))),
        ]);
        let signed_data = sequence(&[
            integer(3),
            tagged(SET, sha256()),
            sequence(&[oid(TST_INFO), tagged(CONTEXT, octets(info))]),
            tagged(CONTEXT, &self.leaf.certificate),
            tagged(SET, signer),
        ]);
        let token = sequence(&[oid("1.2.840.113549.1.7.2"), tagged(CONTEXT, signed_data)]);
        sequence(&[sequence(&[integer(0)]), token])
    }
}
