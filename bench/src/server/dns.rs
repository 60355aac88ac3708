//! A nameserver that gives every name one A record, 127.0.0.1, and no AAAA.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use hickory_resolver::proto::op::{Message, OpCode};
use hickory_resolver::proto::rr::rdata::{A, SOA};
use hickory_resolver::proto::rr::{Name, RData, Record, RecordType};
use tokio::net::UdpSocket;

use super::DOMAIN;

pub async fn serve(socket: UdpSocket) -> Result<()> {
    let mut buffer = [0; 1500];
    loop {
        let (length, client) = socket.recv_from(&mut buffer).await?;
        QUERY_COUNT.fetch_add(1, Ordering::Relaxed);
        if let Ok(response) = build_response(&buffer[..length]) {
            socket.send_to(&response, client).await?;
        }
    }
}

/// The number of queries since the last call.
pub fn take_query_count() -> u64 {
    QUERY_COUNT.swap(0, Ordering::Relaxed)
}

fn build_response(datagram: &[u8]) -> Result<Vec<u8>> {
    let request = Message::from_vec(datagram)?;
    let mut response = Message::response(request.metadata.id, OpCode::Query);
    response.metadata.recursion_desired = true;
    response.metadata.recursion_available = true;

    for query in request.queries {
        if query.query_type == RecordType::A {
            let address = RData::A(A(Ipv4Addr::LOCALHOST));
            response.add_answer(Record::from_rdata(query.name.clone(), TTL, address));
        } else {
            // Without an SOA a resolver may not cache the empty answer (RFC 2308).
            let zone = Name::from_ascii(format!("{DOMAIN}."))?;
            let soa = SOA::new(zone.clone(), zone.clone(), 1, 3600, 600, 86400, TTL);
            response.add_authority(Record::from_rdata(zone, TTL, RData::SOA(soa)));
        }
        response.add_query(query);
    }
    Ok(response.to_vec()?)
}

static QUERY_COUNT: AtomicU64 = AtomicU64::new(0);

const TTL: u32 = 300;
