//! A real nameserver on loopback, over UDP and TCP.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::Log;

#[derive(Clone)]
pub enum Answer {
    Addresses(Vec<IpAddr>, u32),
    Records(Vec<Record>),
    Code(ResponseCode),
    NoResponse,
    ServerFailure,
    Malformed,
    /// The first query is lost, and later ones get this.
    DropFirstQuery(Box<Answer>),
    Delayed(Duration, Box<Answer>),
    /// Queries over UDP are ignored.
    TcpOnly(Box<Answer>),
    /// Queries over UDP get an empty response with the TC flag.
    TruncateOverUdp(Box<Answer>),
    /// A query with EDNS gets FORMERR.
    RejectEdns(Box<Answer>),
    /// The response is changed by this function before it is sent.
    Modified(fn(&mut Message), Box<Answer>),
    /// These answers are sent in order.
    Sequence(Vec<Answer>),
}

pub struct Nameserver {
    pub address: SocketAddr,
    /// Each question's name, with its final dot, and type.
    pub queries: Log<(String, RecordType)>,
    /// The source port and id of each query over UDP.
    pub sources: Log<(u16, u16)>,
    table: AnswerTable,
}

impl Nameserver {
    pub async fn start() -> Self {
        // The port that UDP is given may be taken for TCP.
        for _ in 0..20 {
            if let Ok(server) = Self::bind(([127, 0, 0, 1], 0).into()).await {
                return server;
            }
        }
        panic!("no port is free for both UDP and TCP");
    }

    pub async fn bind(mut address: SocketAddr) -> io::Result<Self> {
        let udp = UdpSocket::bind(address).await?;
        address.set_port(udp.local_addr()?.port());
        let tcp = TcpListener::bind(address).await?;
        let table = AnswerTable {
            queries: Log::new(),
            answers: Arc::default(),
        };
        let server = Self {
            address,
            queries: table.queries.clone(),
            sources: Log::new(),
            table: table.clone(),
        };
        tokio::spawn(table.clone().serve_udp(udp, server.sources.clone()));
        tokio::spawn(async move {
            while let Ok((stream, _)) = tcp.accept().await {
                tokio::spawn(table.clone().serve_tcp(stream));
            }
        });
        Ok(server)
    }

    /// Gives `name` these addresses, which must all be loopback, with this TTL.
    pub fn set_addresses(&self, name: &str, addresses: &[IpAddr], ttl: u32) {
        assert!(addresses.iter().all(IpAddr::is_loopback));
        self.set_answer_for_both_families(name, Answer::Addresses(addresses.to_vec(), ttl));
    }

    pub fn set_answer(&self, name: &str, record_type: RecordType, answer: Answer) {
        let mut answers = self.table.answers.lock().unwrap();
        answers.insert((format!("{name}."), record_type), answer);
    }

    /// Each family's question gets the addresses of that family.
    pub fn set_answer_for_both_families(&self, name: &str, answer: Answer) {
        self.set_answer(name, RecordType::A, answer.clone());
        self.set_answer(name, RecordType::AAAA, answer);
    }
}

#[derive(Clone)]
struct AnswerTable {
    queries: Log<(String, RecordType)>,
    answers: Arc<Mutex<HashMap<(String, RecordType), Answer>>>,
}

impl AnswerTable {
    async fn serve_udp(self, socket: UdpSocket, sources: Log<(u16, u16)>) {
        let (socket, mut buffer) = (Arc::new(socket), [0; 1500]);
        while let Ok((length, peer)) = socket.recv_from(&mut buffer).await {
            let query = Message::from_vec(&buffer[..length]).unwrap();
            sources.push((peer.port(), query.metadata.id));
            let (delay, answer) = self.select_answer(&query);
            let (socket, limit) = (socket.clone(), query.max_payload().into());
            let send = async move {
                for mut response in encode_responses(&query, answer, false) {
                    // Some servers truncate a long response inside a record.
                    if response.len() > limit {
                        response.truncate(limit);
                        response[2] |= TC_FLAG;
                    }
                    socket.send_to(&response, peer).await.ok();
                }
            };
            match delay {
                None => send.await,
                Some(delay) => drop(tokio::spawn(async move {
                    tokio::time::sleep(delay).await;
                    send.await;
                })),
            }
        }
    }

    async fn serve_tcp(self, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let mut query = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut query).await?;
            let query = Message::from_vec(&query).unwrap();
            for response in encode_responses(&query, self.select_answer(&query).1, true) {
                stream.write_u16(response.len() as u16).await?;
                stream.write_all(&response).await?;
            }
        }
    }

    fn select_answer(&self, query: &Message) -> (Option<Duration>, Answer) {
        let question = &query.queries[0];
        let key = (question.name().to_ascii(), question.query_type());
        self.queries.push(key.clone());
        let mut answers = self.answers.lock().unwrap();
        match answers.get(&key).cloned() {
            None => (None, Answer::Code(ResponseCode::NXDomain)),
            Some(Answer::Delayed(delay, answer)) => (Some(delay), *answer),
            Some(Answer::DropFirstQuery(answer)) => {
                answers.insert(key, *answer);
                (None, Answer::NoResponse)
            }
            Some(answer) => (None, answer),
        }
    }
}

fn encode_responses(query: &Message, answer: Answer, is_tcp: bool) -> Vec<Vec<u8>> {
    let question = &query.queries[0];
    let mut response = query.clone().into_response();
    response.metadata.recursion_available = true;
    match answer {
        Answer::Addresses(addresses, ttl) => {
            let record = |ip: IpAddr| Record::from_rdata(question.name().clone(), ttl, ip.into());
            let records = addresses.into_iter().map(record);
            response.add_answers(
                records.filter(|record| record.record_type() == question.query_type()),
            );
        }
        Answer::Records(records) => response.answers = records,
        Answer::Code(code) => response.metadata.response_code = code,
        Answer::ServerFailure => response.metadata.response_code = ResponseCode::ServFail,
        Answer::Malformed => return vec![[&response.to_vec().unwrap()[..4], &[0xff; 40]].concat()],
        Answer::NoResponse => return Vec::new(),
        Answer::TcpOnly(_) if !is_tcp => return Vec::new(),
        Answer::TruncateOverUdp(_) if !is_tcp => response.metadata.truncation = true,
        Answer::RejectEdns(_) if query.edns.is_some() => {
            response.metadata.response_code = ResponseCode::FormErr;
            response.edns = None;
        }
        Answer::TcpOnly(answer) | Answer::TruncateOverUdp(answer) | Answer::RejectEdns(answer) => {
            return encode_responses(query, *answer, is_tcp);
        }
        Answer::Modified(modify, answer) => {
            response = Message::from_vec(&encode_responses(query, *answer, is_tcp)[0]).unwrap();
            modify(&mut response);
        }
        Answer::Sequence(answers) => {
            let encode = |answer| encode_responses(query, answer, is_tcp);
            return answers.into_iter().flat_map(encode).collect();
        }
        Answer::Delayed(..) | Answer::DropFirstQuery(_) => {
            panic!("`Delayed` and `DropFirstQuery` cannot be nested")
        }
    }
    vec![response.to_vec().unwrap()]
}

/// The TC bit, in the third byte of a message.
const TC_FLAG: u8 = 2;
