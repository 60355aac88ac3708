//! Names each blocked destination once on standard error.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Mutex;

use egress_guard::{Class, Hop, Origin, Refusal};

use crate::sync::lock;

#[derive(Default)]
pub(super) struct BlockReporter {
    reported: Mutex<HashSet<(String, u16)>>,
}

impl BlockReporter {
    pub(super) fn report_hop(&self, hop: &Hop) {
        if let Some(refusal) = hop.refusal {
            let remedy = describe_remedy(hop, refusal);
            self.report_block(&hop.origin, &format!("{refusal}; to allow it: {remedy}"));
        }
    }

    pub(super) fn report_block(&self, origin: &Origin, cause: &str) {
        let mut reported = lock(&self.reported);
        let destination = (origin.host().to_owned(), origin.port());
        if reported.len() == MAX_DESTINATIONS || !reported.insert(destination) {
            return;
        }
        let mut text = format!("egress-guard-proxy: blocked {origin}: {cause}\n");
        if reported.len() == MAX_DESTINATIONS {
            text += "egress-guard-proxy: further blocked destinations appear only in --log\n";
        }
        io::stderr().write_all(text.as_bytes()).ok();
    }
}

fn describe_remedy(hop: &Hop, refusal: Refusal) -> String {
    let host = hop.origin.host();
    let blocked_verdict = hop.addresses.iter().find(|it| it.refusal == Some(refusal));
    match (refusal, blocked_verdict) {
        (Refusal::PlainHttp, _) => format!("add {host:?} to `allow_http_for_hosts`"),
        (Refusal::UnlistedHost, _) => format!("add {host:?} to `allow_hosts`"),
        (Refusal::Range(range), _) if range.class() == Class::Metadata => refusal.remedy().into(),
        (Refusal::Range(_) | Refusal::OwnAddress, Some(verdict)) => {
            format!("add \"{}\" to `allow`", verdict.address.to_canonical())
        }
        _ => refusal.remedy().to_owned(),
    }
}

const MAX_DESTINATIONS: usize = 1000;
