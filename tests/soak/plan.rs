//! Each request's parameters and fault. Client and server both derive them from the request ID.

use std::time::Duration;

use fastrand::Rng;
use h2::Reason;

use crate::support::ms;

pub const HOST_COUNT: usize = 2_000;
pub const TENANT_COUNT: usize = 50;
/// Each host is served on one of this many ports.
pub const PORT_COUNT: usize = 4;
/// The hosts below this index have a TTL of zero, and DNS records that keep changing.
pub const UNSTABLE_HOST_COUNT: usize = 100;
/// The timeout of one attempt. A debug build needs longer, or healthy requests would time out.
pub const TIMEOUT: Duration = ms(if cfg!(debug_assertions) { 10_000 } else { 500 });
/// The timeout of all attempts together.
pub const TOTAL_TIMEOUT: Duration = TIMEOUT.saturating_add(ms(300));
/// More than twice tokio's cooperative budget for one poll of a task.
const MAX_FRAMES: usize = 300;
const SEED: u64 = 0x5eed;

#[derive(Debug)]
pub struct RequestPlan {
    pub id: usize,
    pub host_index: usize,
    pub tenant: usize,
    /// A request with an upload is a POST, and one without is a GET.
    pub upload: Option<Upload>,
    /// Whether the caller streams the response body.
    pub is_streamed: bool,
    /// Whether the server uses chunked encoding for the response.
    pub is_chunked: bool,
    pub retries: bool,
    /// The caller drops the request after this many steps: see `polling::abandoning`.
    pub cancel_after: Option<usize>,
    /// See `polling::spending_budget`.
    pub consumes_task_budget: bool,
    pub fault: Option<Fault>,
    /// The size of both bodies, in copies of the request's tag.
    tag_repeat_count: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Upload {
    Bytes,
    /// A stream that declares its length.
    Declared(FramePlan),
    Chunked(FramePlan),
}

/// How an upload stream yields its body. Each position is the number of preceding frames.
#[derive(Clone, Copy, Debug)]
pub struct FramePlan {
    pub count: usize,
    /// The only position at which the stream returns `Pending`. It is at most `fail_at`.
    pub pause_at: Option<usize>,
    pub fail_at: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The connection fails after this many more bytes, possibly during its next request.
    Connection(ConnectionFault, usize),
    /// The response is delayed by this long, possibly past the request's deadline.
    Delay(Duration),
    /// The body arrives in small, frequent chunks until after the deadline.
    SlowBody,
    /// An unsolicited second response follows the first.
    ExtraResponse,
    RedirectToBlocked,
    /// The whole 200 is sent before the upload is read.
    EarlyResponse,
    /// The stream is refused this many times before the server accepts it.
    Refuse(usize),
    /// The server finishes its open streams, and accepts no new ones.
    GoAway,
    /// The server aborts every stream of the connection.
    GoAwayWithError,
    ResetBeforeResponse(Reason),
    /// The stream is reset once the client has the head and half of the body.
    ResetInBody(Reason),
}

#[derive(Clone, Copy, Debug)]
pub enum ConnectionFault {
    Reset,
    Close,
    Stall,
}

impl RequestPlan {
    pub fn for_id(id: usize) -> Self {
        let mut rng = create_seeded_rng("request", id);
        let (host_index, tenant) = generate_host_and_tenant(&mut rng);
        let is_http2 = is_http2_host(host_index);
        let tag_repeat_count = match rng.u8(..100) {
            0 => rng.usize(1..8_000),
            _ => rng.usize(1..64),
        };
        let fault = match rng.u32(..10_000) {
            0..100 => Some(Fault::Connection(
                ConnectionFault::generate(&mut rng),
                rng.usize(..tag_repeat_count * 28 + 300),
            )),
            100..120 => Some(Fault::Delay(ms(rng.u64(..50)))),
            120..122 => Some(Fault::Delay(TIMEOUT + ms(rng.u64(..50)))),
            122..124 => Some(Fault::SlowBody),
            // It must fit in one TLS record, or it would be indistinguishable from the next
            // response.
            124..144 if tag_repeat_count < 64 && !is_http2 => Some(Fault::ExtraResponse),
            144..164 => Some(Fault::RedirectToBlocked),
            164..364 => Some(Fault::EarlyResponse),
            364..614 if is_http2 => Some(Fault::generate_for_http2(&mut rng)),
            _ => None,
        };
        let is_early = matches!(fault, Some(Fault::EarlyResponse));
        let upload = match rng.u8(..8) {
            _ if matches!(fault, Some(Fault::RedirectToBlocked)) => None,
            0 => Some(Upload::Declared(FramePlan::generate(&mut rng, is_early))),
            1 => Some(Upload::Chunked(FramePlan::generate(&mut rng, is_early))),
            2..4 if !is_early => None,
            _ => Some(Upload::Bytes),
        };
        let frames = upload.and_then(Upload::frames);
        Self {
            id,
            host_index,
            tenant,
            upload,
            is_streamed: rng.u8(..4) == 0,
            is_chunked: rng.u8(..4) == 0,
            // A stream cannot be sent twice.
            retries: rng.bool() && frames.is_none(),
            cancel_after: (rng.u8(..50) == 0).then(|| rng.usize(..10)),
            consumes_task_budget: rng.u8(..10) == 0,
            fault,
            // A tag has at least 7 bytes, so no frame is empty.
            tag_repeat_count: tag_repeat_count
                .max(frames.map_or(0, |frames| frames.count.div_ceil(7))),
        }
    }

    /// Returns the plan for a received `method` and `path`, or `None` if they match no plan.
    pub fn identify_request(method: &str, path: &str, request_count: usize) -> Option<Self> {
        let id = path.strip_prefix('/')?.parse().ok()?;
        let plan = (id < request_count).then(|| Self::for_id(id))?;
        (method == if plan.upload.is_some() { "POST" } else { "GET" }).then_some(plan)
    }

    /// A unique marker, included in the request's bodies and in its upload error.
    pub fn tag(&self) -> String {
        format!("<t{} r{}>", self.tenant, self.id)
    }

    /// The body of both the request and the response.
    pub fn body(&self) -> Vec<u8> {
        self.tag().repeat(self.tag_repeat_count).into()
    }

    pub fn tenant_name(&self) -> String {
        format!("tenant {}", self.tenant)
    }

    pub fn frames(&self) -> Option<FramePlan> {
        self.upload?.frames()
    }

    pub fn upload_fails(&self) -> bool {
        self.frames().is_some_and(|frames| frames.fail_at.is_some())
    }

    pub fn has_early_response(&self) -> bool {
        matches!(self.fault, Some(Fault::EarlyResponse))
    }

    pub fn total_timeout(&self) -> Duration {
        if self.retries { TOTAL_TIMEOUT } else { TIMEOUT }
    }
}

fn generate_host_and_tenant(rng: &mut Rng) -> (usize, usize) {
    // One tenant is busy enough to fill its queue.
    let tenant = match rng.u8(..100) {
        0..8 => 0,
        _ => rng.usize(..TENANT_COUNT),
    };
    // Frequent hosts keep connections in use, and the long tail causes pool evictions.
    match rng.u8(..100) {
        0..2 => (rng.usize(..UNSTABLE_HOST_COUNT), tenant),
        2..12 => (rng.usize(UNSTABLE_HOST_COUNT..HOST_COUNT), tenant),
        _ => match rng.usize(UNSTABLE_HOST_COUNT..UNSTABLE_HOST_COUNT + 200) {
            host_index if !is_http2_host(host_index) => (host_index, tenant),
            // Only one tenant's requests to one name share a connection, so such pairs must be few.
            host_index => {
                let index = host_index % (5 * PORT_COUNT);
                (
                    UNSTABLE_HOST_COUNT + index,
                    index + rng.usize(..2) * TENANT_COUNT / 2,
                )
            }
        },
    }
}

impl Fault {
    fn generate_for_http2(rng: &mut Rng) -> Self {
        let reasons = [Reason::NO_ERROR, Reason::CANCEL, Reason::INTERNAL_ERROR];
        let reason = rng.choice(reasons).unwrap();
        match rng.u8(..12) {
            0..2 => Self::Refuse(1),
            2 => Self::Refuse(2),
            3..6 => Self::GoAway,
            6 => Self::GoAwayWithError,
            7..9 => Self::ResetBeforeResponse(reason),
            9..11 => Self::ResetInBody(reason),
            // `REFUSED_STREAM` after a response head is invalid, so the client must not resend.
            _ => Self::ResetInBody(Reason::REFUSED_STREAM),
        }
    }
}

impl Upload {
    fn frames(self) -> Option<FramePlan> {
        match self {
            Self::Bytes => None,
            Self::Declared(frames) | Self::Chunked(frames) => Some(frames),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bytes => "bytes",
            Self::Declared(_) => "declared",
            Self::Chunked(_) => "chunked",
        }
    }
}

impl FramePlan {
    fn generate(rng: &mut Rng, must_pause: bool) -> Self {
        let count = rng.usize(1..=MAX_FRAMES);
        let fail_at = match rng.u8(..40) {
            0 => Some(0),
            1..3 => Some(count),
            3..8 => Some(rng.usize(..=count)),
            _ => None,
        };
        let end = fail_at.unwrap_or(count);
        let pause_at = match rng.u8(..8) {
            0 => Some(end),
            choice => (choice == 1 || must_pause).then(|| rng.usize(..=end)),
        };
        Self {
            count,
            pause_at,
            fail_at,
        }
    }
}

impl ConnectionFault {
    pub fn generate(rng: &mut Rng) -> Self {
        match rng.u8(..10) {
            0 => Self::Stall,
            1..4 => Self::Close,
            _ => Self::Reset,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Reset => "reset",
            Self::Close => "close",
            Self::Stall => "stall",
        }
    }
}

/// Half of the ports serve HTTP/2.
pub fn is_http2_host(host_index: usize) -> bool {
    host_index % PORT_COUNT >= PORT_COUNT / 2
}

pub fn format_host_name(host_index: usize) -> String {
    format!("n{host_index}.soak.test")
}

/// Returns an independent, deterministic generator for each `purpose` and `number`.
pub fn create_seeded_rng(purpose: &str, number: usize) -> Rng {
    let mix = |seed: u64, word: u64| Rng::with_seed(seed ^ word).u64(..);
    let words = purpose.bytes().map(u64::from).chain([number as u64]);
    Rng::with_seed(words.fold(SEED, mix))
}
