//! The rows that talk to the servers: one request at a time, unless the row says otherwise.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use egress_guard::ClientBuilder;
use egress_guard::agent::colvo::Turn;
use egress_guard::agent::deepblocker::SigningKey;

use super::OperationJob;
use super::senders::{
    CheckSender, ColvoSender, ConnectorSender, DeepBlockerSender, DownloadSender, MaskingSender,
    TenantSender, TowerSender, UploadSender,
};
use crate::clients::{self, Sender};
use crate::exchange::{ExchangeSpec, ResponseMode};
use crate::payload::{self, KB};
use crate::sampling::{LoadGenerator, cpu};
use crate::server::{Session, SessionConfig};
use crate::system::{RuntimeFlavor, get_cpu_time};
use crate::workload::CONCURRENCY;

/// `Client::check` over names in round-robin order. A name evicted from the cache is re-resolved.
pub fn measure_check(job: &OperationJob) -> Result<f64> {
    let traffic = Traffic {
        host_count: job.size,
        ..Traffic::SMALL
    };
    traffic.measure_sender(job, |builder, _| Ok(CheckSender(builder.build()?)))
}

/// A new connection from the `Connector`, and one exchange of prebuilt bytes on it.
pub fn measure_connector(job: &OperationJob) -> Result<f64> {
    Traffic::with_reconnects(job).measure_sender(job, |builder, _| {
        Ok(ConnectorSender(builder.build()?.connector()))
    })
}

/// The plain buffered request, which the rows of the same sizes compare with.
pub fn measure_send(job: &OperationJob) -> Result<f64> {
    Traffic::with_response_body(job, ResponseMode::KeepAlive)
        .measure_sender(job, |builder, _| Ok(builder.build()?))
}

pub fn measure_service(job: &OperationJob) -> Result<f64> {
    Traffic::with_response_body(job, ResponseMode::KeepAlive)
        .measure_sender(job, |builder, _| Ok(TowerSender(builder.build()?)))
}

/// A response read as a stream.
pub fn measure_download(job: &OperationJob, response_mode: ResponseMode) -> Result<f64> {
    Traffic::with_response_body(job, response_mode)
        .measure_sender(job, |builder, _| Ok(DownloadSender(builder.build()?)))
}

pub fn measure_upload(job: &OperationJob) -> Result<f64> {
    Traffic::with_request_body(job)
        .measure_sender(job, |builder, _| Ok(UploadSender::Sized(builder.build()?)))
}

pub fn measure_upload_chunked(job: &OperationJob) -> Result<f64> {
    Traffic::with_request_body(job).measure_sender(job, |builder, _| {
        Ok(UploadSender::Chunked(builder.build()?))
    })
}

pub fn measure_proxy(job: &OperationJob) -> Result<f64> {
    measure_through_proxy(
        job,
        Traffic::with_response_body(job, ResponseMode::KeepAlive),
    )
}

pub fn measure_proxy_reconnect(job: &OperationJob) -> Result<f64> {
    measure_through_proxy(job, Traffic::with_reconnects(job))
}

/// Small requests at once, which the observer and tenant rows compare with.
pub fn measure_concurrent(job: &OperationJob) -> Result<f64> {
    Traffic::concurrent(job.size).measure_sender(job, |builder, _| Ok(builder.build()?))
}

pub fn measure_observer(job: &OperationJob) -> Result<f64> {
    let receipts = Arc::new(AtomicU64::new(0));
    let counter = receipts.clone();
    let nanoseconds = Traffic::concurrent(job.size).measure_sender(job, |builder, _| {
        let builder = builder.observer(move |_| {
            counter.fetch_add(1, Ordering::Relaxed);
        });
        Ok(builder.build()?)
    })?;
    ensure!(
        receipts.load(Ordering::Relaxed) > 0,
        "the observer received no receipt"
    );
    Ok(nanoseconds)
}

/// 64 small requests at a time for tenants in turn, under limits that are never reached.
pub fn measure_tenants(job: &OperationJob) -> Result<f64> {
    Traffic::concurrent(CONCURRENCY).measure_sender(job, |builder, _| {
        let builder = builder
            .max_in_flight(CONCURRENCY)
            .max_in_flight_per_origin(CONCURRENCY)
            .max_in_flight_per_tenant(CONCURRENCY);
        Ok(TenantSender::new(builder.build()?, job.size))
    })
}

/// Tenants that each read a 256 KB response at the same time, all charged to the default budget.
pub fn measure_body_budget(job: &OperationJob) -> Result<f64> {
    let traffic = Traffic {
        spec: ExchangeSpec::SMALL.with_response_length(256 * KB),
        ..Traffic::concurrent(job.size)
    };
    traffic.measure_sender(job, |builder, _| {
        Ok(TenantSender::new(builder.build()?, job.size))
    })
}

/// Requests with no tenant, of which all but 16 wait for the overall limit.
pub fn measure_queue(job: &OperationJob) -> Result<f64> {
    Traffic::concurrent(job.size).measure_sender(job, |builder, _| {
        Ok(builder
            .max_in_flight(MAX_IN_FLIGHT)
            .max_queued(job.size)
            .build()?)
    })
}

/// The same, waiting for the origin's limit.
pub fn measure_origin_queue(job: &OperationJob) -> Result<f64> {
    Traffic::concurrent(job.size).measure_sender(job, |builder, _| {
        Ok(builder
            .max_in_flight_per_origin(MAX_IN_FLIGHT)
            .max_queued(job.size)
            .build()?)
    })
}

/// As many tenants as requests, waiting for the overall limit.
pub fn measure_tenant_queue(job: &OperationJob) -> Result<f64> {
    Traffic::concurrent(job.size).measure_sender(job, |builder, _| {
        let builder = builder.max_in_flight(MAX_IN_FLIGHT).max_queued(job.size);
        Ok(TenantSender::new(builder.build()?, job.size))
    })
}

pub fn measure_deepblocker(job: &OperationJob) -> Result<f64> {
    let key = SigningKey::new(&"5a".repeat(32))?;
    Traffic::for_agent(job).measure_sender(job, |builder, _| {
        Ok(DeepBlockerSender(builder.build()?, key))
    })
}

pub fn measure_colvo(job: &OperationJob) -> Result<f64> {
    let turn = create_turn(job.size)?;
    Traffic::for_agent(job)
        .measure_sender(job, |builder, _| Ok(ColvoSender(builder.build()?, turn)))
}

/// A turn whose response repeats the credentials about every 200 bytes.
pub fn measure_colvo_masking(job: &OperationJob) -> Result<f64> {
    let spec = ExchangeSpec::SMALL
        .with_response_mode(ResponseMode::Leak)
        .with_response_length(job.size);
    let turn = create_turn(spec.request_length)?;
    let traffic = Traffic {
        spec,
        ..Traffic::SMALL
    };
    traffic.measure_sender(job, |builder, _| {
        Ok(MaskingSender(ColvoSender(builder.build()?, turn)))
    })
}

fn create_turn(characters: usize) -> Result<Turn> {
    let mut turn = Turn::sample();
    turn.messages[0].content = String::from_utf8(payload::get_prefix(characters).into())?;
    Ok(turn)
}

fn measure_through_proxy(job: &OperationJob, traffic: Traffic) -> Result<f64> {
    traffic.measure_sender(job, |builder, session| {
        Ok(builder.proxy(format!("http://{}", session.proxy)).build()?)
    })
}

struct Traffic {
    spec: ExchangeSpec,
    host_count: usize,
    concurrency: usize,
}

impl Traffic {
    const SMALL: Self = Self {
        spec: ExchangeSpec::SMALL,
        host_count: 1,
        concurrency: 1,
    };

    fn with_request_body(job: &OperationJob) -> Self {
        Self {
            spec: ExchangeSpec::SMALL.with_request_length(job.size),
            ..Self::SMALL
        }
    }

    fn with_response_body(job: &OperationJob, response_mode: ResponseMode) -> Self {
        Self {
            spec: ExchangeSpec::SMALL
                .with_response_length(job.size)
                .with_response_mode(response_mode),
            ..Self::SMALL
        }
    }

    fn for_agent(job: &OperationJob) -> Self {
        let spec = ExchangeSpec::SMALL.with_response_mode(ResponseMode::Agent);
        Self {
            spec: spec
                .with_request_length(job.size)
                .with_response_length(job.size),
            ..Self::SMALL
        }
    }

    fn with_reconnects(job: &OperationJob) -> Self {
        Self {
            spec: ExchangeSpec::SMALL.with_response_mode(ResponseMode::Close),
            host_count: job.size,
            ..Self::SMALL
        }
    }

    fn concurrent(concurrency: usize) -> Self {
        Self {
            concurrency,
            ..Self::SMALL
        }
    }

    /// Nanoseconds of CPU per request of the sender that `build` makes.
    fn measure_sender<S: Sender>(
        self,
        job: &OperationJob,
        build: impl FnOnce(ClientBuilder, &Session) -> Result<S>,
    ) -> Result<f64> {
        let session = Session::open(&job.endpoints, SessionConfig::DEFAULT)?;
        RuntimeFlavor::CurrentThread
            .build_runtime()?
            .block_on(async {
                let builder = clients::egress_guard::create_builder(&job.endpoints)?;
                let sender = Arc::new(build(builder, &session)?);
                let load = LoadGenerator::new(
                    sender,
                    session.server_address,
                    self.spec,
                    self.host_count,
                    self.concurrency,
                )?;

                cpu::warm_up(&load).await?;
                let start = get_cpu_time();
                let requests = load.run_for(job.duration).await?;
                Ok((get_cpu_time() - start).as_nanos() as f64 / requests as f64)
            })
    }
}

/// The limit on requests in flight, in the rows that queue.
const MAX_IN_FLIGHT: usize = 16;
