//! Entries of a Rekor v1 log. Each is the second leaf of a tree of two.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Key, base64, hash};

#[derive(Clone)]
pub struct LogEntry {
    pub time: u64,
    /// The signed entry timestamp.
    pub promise: Option<Vec<u8>>,
    /// The inclusion proof, which only bundles carry.
    pub sibling: Vec<u8>,
    body: Value,
    log_id: Vec<u8>,
    checkpoint: String,
    root: Vec<u8>,
}

fn hashed(bytes: impl AsRef<[u8]>) -> Value {
    json!({ "algorithm": "sha256", "value": hex::encode(hash(bytes)) })
}

fn leaf_hash(body: &Value) -> Vec<u8> {
    hash(format!("\0{body}"))
}

pub fn hashed_rekord(payload: &str, signature: &[u8], certificate_pem: &str) -> Value {
    let signature =
        json!({ "content": base64(signature), "publicKey": { "content": base64(certificate_pem) } });
    let spec = json!({ "data": { "hash": hashed(payload) }, "signature": signature });
    json!({ "apiVersion": "0.0.1", "kind": "hashedrekord", "spec": spec })
}

/// `verifier` is PEM in base64.
pub fn dsse(envelope: &str, verifier: &str) -> Value {
    let parsed: Value = serde_json::from_str(envelope).unwrap();
    let spec = json!({
        "envelopeHash": hashed(envelope),
        "payloadHash": hashed(BASE64_STANDARD.decode(parsed["payload"].as_str().unwrap()).unwrap()),
        "signatures": [{ "signature": parsed["signatures"][0]["sig"], "verifier": verifier }],
    });
    json!({ "apiVersion": "0.0.1", "kind": "dsse", "spec": spec })
}

impl LogEntry {
    pub(super) fn new(log: &Key, body: Value, time: u64) -> Self {
        let sibling = leaf_hash(&json!("the first entry"));
        let root = hash([&[1][..], &sibling, &leaf_hash(&body)].concat());
        let note = format!("rekor.test - 1\n2\n{}\n", base64(&root));
        let signature = base64([&log.id()[..4], &log.sign_bytes(&note)].concat());
        let checkpoint = format!("{note}\n— rekor.test {signature}\n");
        let entry = Self { time, promise: None, sibling, body, log_id: log.id(), checkpoint, root };
        Self { promise: Some(log.sign_bytes(entry.promised().to_string())), ..entry }
    }

    pub(super) fn uuid(&self) -> String {
        hex::encode(leaf_hash(&self.body))
    }

    /// The keys are in canonical order.
    fn promised(&self) -> Value {
        let (body, log) = (base64(self.body.to_string()), hex::encode(&self.log_id));
        json!({ "body": body, "integratedTime": self.time, "logID": log, "logIndex": 1 })
    }

    pub(super) fn in_annotation(&self) -> Value {
        json!({ "SignedEntryTimestamp": self.promise.as_ref().map(base64), "Payload": self.promised() })
    }

    pub(super) fn in_bundle(&self) -> Value {
        let mut entry = json!({
            "logIndex": "1",
            "logId": { "keyId": base64(&self.log_id) },
            "kindVersion": { "kind": self.body["kind"], "version": self.body["apiVersion"] },
            "integratedTime": self.time.to_string(),
            "inclusionProof": {
                "logIndex": "1",
                "treeSize": "2",
                "rootHash": base64(&self.root),
                "hashes": [base64(&self.sibling)],
                "checkpoint": { "envelope": self.checkpoint },
            },
            "canonicalizedBody": base64(self.body.to_string()),
        });
        if let Some(promise) = &self.promise {
            entry["inclusionPromise"] = json!({ "signedEntryTimestamp": base64(promise) });
        }
        entry
    }

    /// As Rekor's API returns it.
    pub(super) fn in_reply(&self) -> Value {
        let mut entry = self.promised();
        entry["verification"] = json!({
            "signedEntryTimestamp": self.promise.as_ref().map(base64),
            "inclusionProof": {
                "logIndex": 1,
                "treeSize": 2,
                "rootHash": hex::encode(&self.root),
                "hashes": [hex::encode(&self.sibling)],
                "checkpoint": self.checkpoint,
            },
        });
        entry
    }
}
