//! What a client's connection is doing, which its requests, its socket and its task share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use crate::eviction::EvictionEntry;
use crate::limiter::Permit;
use crate::sync::lock;

pub(crate) struct ConnectionActivity {
    pub(crate) has_seen_connect: AtomicBool,
    eviction: Arc<EvictionEntry>,
    request: Mutex<Option<ActiveRequest>>,
}

struct ActiveRequest {
    permit: Arc<Permit>,
    deadline: Option<Instant>,
}

impl ConnectionActivity {
    pub(crate) fn new(eviction: Arc<EvictionEntry>) -> Self {
        Self {
            has_seen_connect: AtomicBool::new(false),
            eviction,
            request: Mutex::default(),
        }
    }

    /// Keeps `permit`, and so prevents eviction, until the returned reference has been dropped and
    /// the response has been flushed. hyper drops a body before it has written all of it.
    pub(crate) fn begin_request(&self, permit: Permit) -> Arc<Permit> {
        let permit = Arc::new(permit);
        self.eviction.mark_active();
        *lock(&self.request) = Some(ActiveRequest {
            permit: permit.clone(),
            deadline: None,
        });
        permit
    }

    /// Ends the request, unless its handler, its body or its tunnel still refers to the permit.
    pub(crate) fn release_unused_permit(&self) {
        let is_unused = |request: &mut ActiveRequest| Arc::strong_count(&request.permit) == 1;
        if lock(&self.request).take_if(is_unused).is_some() {
            self.eviction.mark_idle();
        }
    }

    /// Sets the time after which a blocked write of the current response fails.
    pub(crate) fn set_deadline(&self, deadline: Option<Instant>) {
        if let Some(request) = &mut *lock(&self.request) {
            request.deadline = deadline;
        }
    }

    pub(crate) fn get_deadline(&self) -> Option<Instant> {
        lock(&self.request).as_ref()?.deadline
    }
}
