//! TLS servers that echo bodies, inject the planned faults, and restart.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use crate::caller::DEADLINE_TOLERANCE;
use crate::fault_stream::{FaultInjectingStream, FaultTrigger};
use crate::plan::{ConnectionFault, Fault, RequestPlan, create_seeded_rng};
use crate::recorder::{EventRecorder, RequestFlag};
use crate::support::loopback::BLOCKED_IP;
use crate::support::{
    CHUNKED_HEAD, OK_RESPONSE, encode_chunk, encode_response, ms, read_head, read_until_closed,
    write_and_flush,
};
use crate::{http2, upload};

/// A little more than a full handshake and a request take.
const HANDSHAKE_BYTES: usize = 4_000;

pub struct RestartableServer {
    pub address: SocketAddr,
    pub restart: Notify,
    tls: TlsAcceptor,
    recorder: Arc<EventRecorder>,
    /// Reserves the port during a restart, so that no other process can bind it and be dialled.
    _reservation: TcpSocket,
}

impl RestartableServer {
    pub fn start(address: SocketAddr, tls: TlsAcceptor, recorder: Arc<EventRecorder>) -> Arc<Self> {
        let reservation = bind_socket(address);
        let server = Arc::new(Self {
            address: reservation.local_addr().unwrap(),
            restart: Notify::new(),
            tls,
            recorder,
            _reservation: reservation,
        });
        tokio::spawn(server.clone().run(server.listen()));
        server
    }

    fn listen(&self) -> TcpListener {
        bind_socket(self.address).listen(1024).unwrap()
    }

    async fn run(self: Arc<Self>, mut listener: TcpListener) {
        let mut connections = JoinSet::new();
        let mut rng = create_seeded_rng("handshake", 0);
        loop {
            tokio::select! {
                accepted = listener.accept() => {
                    let fault = (ConnectionFault::generate(&mut rng), rng.usize(..HANDSHAKE_BYTES));
                    let fault = (rng.u8(..25) == 0).then_some(fault);
                    let (socket, seed) = (accepted.unwrap().0, rng.u64(..));
                    connections.spawn(self.clone().serve_connection(socket, fault, seed));
                }
                Some(result) = connections.join_next() => result.unwrap(),
                () = self.restart.notified() => {
                    self.recorder.record_restart(self.address);
                    drop(listener);
                    connections.shutdown().await;
                    sleep(ms(30)).await;
                    listener = self.listen();
                }
            }
        }
    }

    async fn serve_connection(
        self: Arc<Self>,
        socket: TcpStream,
        handshake_fault: Option<(ConnectionFault, usize)>,
        seed: u64,
    ) {
        socket.set_nodelay(true).ok();
        self.recorder.record_event("server", "connection");
        let trigger = FaultTrigger::default();
        if let Some((fault_kind, bytes)) = handshake_fault {
            trigger.arm(fault_kind, bytes);
        }
        let mut faulty_stream = FaultInjectingStream {
            socket,
            trigger: trigger.clone(),
        };

        let (mut stage, mut _outage) = ("fault in handshake", None);
        if let Ok(stream) = self.tls.accept(&mut faulty_stream).await {
            let session = stream.get_ref().1;
            let host = session.server_name().unwrap().to_owned();
            if session.alpn_protocol() == Some(b"h2") {
                let server = http2::Http2Connection::new(
                    &self.recorder,
                    &host,
                    self.address.port(),
                    &trigger,
                );
                (stage, _outage) = (http2::FAULT_TOPIC, server.serve(stream, seed).await);
            } else {
                self.serve_http1(stream, &trigger, &mut stage).await;
                if trigger.fired_fault().is_some() {
                    self.recorder.record_connection_fault(host);
                }
            }
        }
        if let Some(fault_kind) = trigger.fired_fault() {
            self.recorder.record_event(stage, fault_kind.name());
            match fault_kind {
                ConnectionFault::Reset => drop(faulty_stream.socket.set_zero_linger()),
                ConnectionFault::Close => {}
                // Only the client can end this, so a socket that it leaks stays open.
                ConnectionFault::Stall => read_until_closed(&mut faulty_stream.socket).await,
            }
        }
    }

    async fn serve_http1(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        trigger: &FaultTrigger,
        stage: &mut &'static str,
    ) -> Option<()> {
        let mut stream = BufReader::with_capacity(512, stream);
        loop {
            *stage = "fault in request";
            let Some(plan) = self.identify_request(&read_head(&mut stream).await?) else {
                self.recorder.corrupt_request_count.fetch_add(1, Relaxed);
                return None;
            };
            self.recorder.record_arrival(plan.id);
            if let Some(Fault::Connection(fault_kind, bytes)) = plan.fault {
                trigger.arm(fault_kind, bytes);
            }

            let body = plan.body();
            if plan.has_early_response() {
                self.send_planned_response(&mut stream, &plan, &body)
                    .await?;
                self.recorder.set_flag(plan.id, RequestFlag::RespondedEarly);
            }

            let mut received = Vec::new();
            let end = upload::read_body(&mut stream, &plan, &mut received).await;
            if end.is_none() && trigger.fired_fault().is_none() {
                self.recorder
                    .set_flag(plan.id, RequestFlag::UploadTruncated);
            }
            upload::verify_received(&plan, &received, end.is_some(), &self.recorder);
            end?;

            if !plan.has_early_response() {
                *stage = "fault in response";
                self.send_planned_response(&mut stream, &plan, &body)
                    .await?;
            }
        }
    }

    fn identify_request(&self, head: &str) -> Option<RequestPlan> {
        let mut fields = head.split(' ');
        RequestPlan::identify_request(
            fields.next()?,
            fields.next()?,
            self.recorder.request_count(),
        )
    }

    async fn send_planned_response(
        &self,
        stream: &mut (impl AsyncWrite + Unpin),
        plan: &RequestPlan,
        body: &[u8],
    ) -> Option<()> {
        let mut response_bytes = match plan.is_chunked {
            true => [CHUNKED_HEAD, &encode_chunk(body), &encode_chunk(b"")].concat(),
            false => encode_response(&[], body),
        };
        match plan.fault {
            None | Some(Fault::Connection(..)) => {}
            Some(Fault::Delay(delay)) => {
                self.recorder.record_event("response", "delayed");
                sleep(delay).await;
            }
            Some(Fault::EarlyResponse) => self.recorder.record_event("response", "early"),
            Some(Fault::SlowBody) => {
                self.recorder.record_event("response", "slow body");
                write_and_flush(stream, CHUNKED_HEAD).await?;
                for _ in 0..(plan.total_timeout() + DEADLINE_TOLERANCE).as_millis() / 50 {
                    sleep(ms(50)).await;
                    write_and_flush(stream, &encode_chunk(plan.tag().as_bytes())).await?;
                }
                return None;
            }
            Some(Fault::ExtraResponse) => {
                self.recorder.record_event("response", "extra response");
                response_bytes.extend(OK_RESPONSE);
            }
            Some(Fault::RedirectToBlocked) => {
                self.recorder
                    .record_event("response", "redirect to blocked address");
                let location = format!("location: https://{BLOCKED_IP}:{}/", self.address.port());
                let head = format!("HTTP/1.1 307 Moved\r\n{location}\r\ncontent-length: 0\r\n\r\n");
                response_bytes = head.into();
            }
            Some(fault) => unreachable!("{fault:?} is planned only for HTTP/2"),
        }
        write_and_flush(stream, &response_bytes).await
    }
}

fn bind_socket(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseport(true).unwrap();
    socket.bind(address).unwrap();
    socket
}
