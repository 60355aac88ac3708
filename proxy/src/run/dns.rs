//! The command's nameserver. It answers each name with a synthetic address, and sends no query.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};

use egress_guard::Target;
use hashlink::LinkedHashMap;
use hickory_proto::op::{Message, OpCode, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use tokio::net::UdpSocket;

use crate::sync::lock;

/// Maps names to synthetic addresses and back.
#[derive(Default)]
pub(super) struct NameTable {
    /// Each name's index in `names`, with the least recently used first.
    indices: LinkedHashMap<Arc<str>, usize>,
    names: Vec<Arc<str>>,
}

impl NameTable {
    pub(super) fn find_name(&mut self, address: IpAddr) -> Option<Arc<str>> {
        let IpAddr::V4(address) = address else {
            return None;
        };
        let index = address.to_bits().checked_sub(FIRST_ADDRESS.to_bits())?;
        let name = self.names.get(index as usize)?;
        self.indices.to_back(name);
        Some(name.clone())
    }

    /// When the table is full, a new name takes the address of the least recently used one.
    fn assign_address(&mut self, name: &str) -> Ipv4Addr {
        let index = self.indices.to_back(name).copied().unwrap_or_else(|| {
            let (name, mut index) = (Arc::<str>::from(name), self.names.len());
            if index < MAX_NAMES {
                self.names.push(name.clone());
            } else {
                (_, index) = self.indices.pop_front().expect("the table is full");
                self.names[index] = name.clone();
            }
            self.indices.insert(name, index);
            index
        });
        Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + index as u32)
    }
}

pub(super) async fn serve_dns(socket: UdpSocket, table: Arc<Mutex<NameTable>>) {
    let mut buffer = [0; 4096];
    loop {
        if let Ok((length, client)) = socket.recv_from(&mut buffer).await
            && let Some(response) = answer_query(&buffer[..length], &table)
        {
            socket.send_to(&response, client).await.ok();
        }
    }
}

/// Only A queries get a record. Other types get an empty answer.
fn answer_query(bytes: &[u8], table: &Mutex<NameTable>) -> Option<Vec<u8>> {
    let request = Message::from_vec(bytes).ok()?;
    let query = request.queries.first()?;
    let mut response = Message::response(request.metadata.id, OpCode::Query);
    response.metadata.recursion_desired = request.metadata.recursion_desired;
    response.metadata.recursion_available = true;
    response.add_query(query.clone());

    let name = query.name.to_ascii().to_ascii_lowercase();
    let name = name.trim_end_matches('.');
    // A label can hold any byte, so check that a URL parser reads the name as exactly this host.
    if !Target::parse(&format!("http://{name}/")).is_ok_and(|url| url.origin().host() == name) {
        response.metadata.response_code = ResponseCode::NXDomain;
    } else if query.query_type == RecordType::A {
        let address = match name.rsplit('.').next() {
            Some("localhost") => Ipv4Addr::LOCALHOST,
            _ => lock(table).assign_address(name),
        };
        let data = RData::A(address.into());
        response.add_answer(Record::from_rdata(query.name.clone(), TTL_SECONDS, data));
    }
    response.to_vec().ok()
}

/// In 198.18.0.0/15, which RFC 2544 reserves for benchmarks, and above the veth pair's addresses.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 0);
const MAX_NAMES: usize = 100_000;
const TTL_SECONDS: u32 = 60;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_table_reuses_least_recently_used_address() {
        let mut table = NameTable::default();
        let addresses =
            Vec::from_iter((0..MAX_NAMES).map(|n| table.assign_address(&format!("{n}"))));
        assert_eq!(table.assign_address("0"), addresses[0]);
        assert_eq!(table.find_name(addresses[1].into()).as_deref(), Some("1"));
        assert_eq!(table.assign_address("new"), addresses[2]);
        assert_eq!(table.find_name(addresses[2].into()).as_deref(), Some("new"));
        assert_eq!(table.assign_address("2"), addresses[3]);
    }
}
