//! Parses the headers of received frames, and limits the frames that no request needs.
//!
//! h2 answers any number of PING and SETTINGS frames, and accepts any number of 1xx responses. So
//! each frame is charged here, before h2 sees it, to credit that only requests and elapsed time add.

use tokio::time::Instant;

use super::STREAM_WINDOW;
use crate::message::incoming::MAX_HEAD_BYTES;

const HEADER_BYTES: usize = 9;
const DATA: u8 = 0;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const ENHANCE_YOUR_CALM: u8 = 11;
const PADDED: u8 = 0x8;
const MAX_PADDING: u64 = 256;
/// h2 ends the connection at a longer frame, with a more exact error than ours.
const MAX_FRAME_BYTES: u64 = 16 * 1024;

/// The minimum charge for a frame that carries no body.
const MIN_FRAME_COST: u64 = 64;
/// Four small frames a second, for pings in either direction.
const CREDIT_PER_SECOND: u64 = 4 * MIN_FRAME_COST;

/// A shorter frame takes memory and CPU time out of proportion to its part of the window.
const SMALL_FRAME_BYTES: u32 = 4096;
/// After this many small frames, the connection's task coalesces the unread ones and yields.
const SMALL_FRAMES_PER_BATCH: usize = 128;

/// The server has sent more than its credit allows.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct FrameLimitExceeded;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct FrameRateLimiter {
    /// The part of the next frame's header that has arrived.
    header: [u8; HEADER_BYTES],
    header_len: usize,
    /// How much of the current frame's payload is still to come.
    payload_remaining: usize,
    /// For frames that carry no body: headers, interim responses and control frames.
    overhead_credit: u64,
    /// For bodies. It mirrors flow control, which h2 does not apply to a stream that was reset.
    body_credit: u64,
    /// The number of WINDOW_UPDATE frames that are free because of uploads.
    window_updates: u64,
    last_refill: Instant,
    open_streams: u64,
    small_frame_count: usize,
    pub(super) has_settings: bool,
    /// The server has sent GOAWAY, or has reset a stream with ENHANCE_YOUR_CALM.
    pub(super) is_server_draining: bool,
}

impl FrameRateLimiter {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            header: [0; HEADER_BYTES],
            header_len: 0,
            payload_remaining: 0,
            overhead_credit: MAX_HEAD_BYTES,
            body_credit: 0,
            window_updates: 0,
            last_refill: now,
            open_streams: 0,
            small_frame_count: 0,
            has_settings: false,
            is_server_draining: false,
        }
    }

    /// Charges for the frames that begin in `bytes`.
    pub(super) fn receive(
        &mut self,
        mut bytes: &[u8],
        now: Instant,
    ) -> Result<(), FrameLimitExceeded> {
        while !bytes.is_empty() {
            if self.payload_remaining == 0 {
                let (part, rest) = bytes.split_at(bytes.len().min(HEADER_BYTES - self.header_len));
                self.header[self.header_len..][..part.len()].copy_from_slice(part);
                (self.header_len, bytes) = ((self.header_len + part.len()) % HEADER_BYTES, rest);
                if self.header_len > 0 {
                    break;
                }
                self.begin_frame(now)?;
            }
            let (payload, rest) = bytes.split_at(self.payload_remaining.min(bytes.len()));
            (self.payload_remaining, bytes) = (self.payload_remaining - payload.len(), rest);
            match (self.payload_remaining, self.header[3], payload) {
                (0, SETTINGS, _) => self.has_settings = true,
                // The last byte distinguishes all of the defined error codes.
                (0, RST_STREAM, [.., ENHANCE_YOUR_CALM]) => self.is_server_draining = true,
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn is_batch_full(&self) -> bool {
        self.small_frame_count >= SMALL_FRAMES_PER_BATCH
    }

    /// Returns whether the batch of small frames is full, and if so starts the next one.
    pub(super) fn take_full_batch(&mut self) -> bool {
        let is_full = self.is_batch_full();
        if is_full {
            self.small_frame_count = 0;
        }
        is_full
    }

    /// Adds the credit for one response. Returns whether the connection was idle.
    pub(super) fn open_stream(&mut self) -> bool {
        self.open_streams += 1;
        self.body_credit += u64::from(STREAM_WINDOW);
        // Small responses leave most of their credit unused, which must not accumulate.
        if self.overhead_credit <= self.open_streams * MAX_HEAD_BYTES {
            self.overhead_credit += MAX_HEAD_BYTES;
        }
        self.open_streams == 1
    }

    /// A stream that was not read to its end keeps its credit, for the bytes in flight.
    pub(super) fn close_stream(&mut self, was_read_to_end: bool) {
        self.open_streams -= 1;
        if was_read_to_end {
            self.body_credit = self.body_credit.saturating_sub(STREAM_WINDOW.into());
        }
    }

    /// Restores the credit for `bytes` of a body that the caller has read.
    pub(super) fn record_body_read(&mut self, bytes: usize) {
        self.body_credit += bytes as u64;
    }

    /// Adds credit for the frames with which a server acknowledges `bytes` of an upload.
    pub(super) fn record_upload(&mut self, bytes: usize) {
        // One for the stream and one for the connection.
        self.window_updates += 2 * bytes.div_ceil(1024) as u64;
        // Some servers also ping whenever data arrives, to measure the bandwidth.
        let pings = bytes.div_ceil(MAX_FRAME_BYTES as usize) as u64;
        let headroom =
            ((self.open_streams + 1) * MAX_HEAD_BYTES).saturating_sub(self.overhead_credit);
        self.overhead_credit += headroom.min(pings * MIN_FRAME_COST);
    }

    fn begin_frame(&mut self, now: Instant) -> Result<(), FrameLimitExceeded> {
        let [high, middle, low, kind, flags, ..] = self.header;
        let length = u32::from_be_bytes([0, high, middle, low]);
        self.payload_remaining = length as usize;
        self.is_server_draining |= kind == GOAWAY;
        self.small_frame_count += usize::from(length < SMALL_FRAME_BYTES);

        if kind == WINDOW_UPDATE && self.window_updates > 0 {
            self.window_updates -= 1;
            return Ok(());
        }
        let length = MAX_FRAME_BYTES.min(length.into());
        if kind == DATA && length > 0 {
            // The caller never reads padding, so it would never be credited back.
            let padding = if flags & PADDED == 0 { 0 } else { MAX_PADDING };
            let cost = length.saturating_sub(padding).max(1);
            if let Some(left) = self.body_credit.checked_sub(cost) {
                self.body_credit = left;
                return Ok(());
            }
        }

        let cost = length.max(MIN_FRAME_COST);
        if self.overhead_credit < cost {
            let refill = (now - self.last_refill).as_secs() * CREDIT_PER_SECOND;
            self.overhead_credit += refill.min(MAX_HEAD_BYTES);
            self.last_refill = now;
        }
        self.overhead_credit = self
            .overhead_credit
            .checked_sub(cost)
            .ok_or(FrameLimitExceeded)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const PING: u8 = 6;

    fn create_limiter(stream_count: usize) -> FrameRateLimiter {
        let mut limiter = FrameRateLimiter::new(Instant::now());
        for index in 0..stream_count {
            assert_eq!(limiter.open_stream(), index == 0);
        }
        limiter
    }

    fn encode_frame(kind: u8, flags: u8, length: usize) -> Vec<u8> {
        let [_, high, middle, low] = (length as u32).to_be_bytes();
        let header = [high, middle, low, kind, flags, 0, 0, 0, 1];
        // If the payload were parsed as a header, it would set `is_server_draining`.
        [&header[..], &vec![GOAWAY; length]].concat()
    }

    /// Repeats a frame until it exceeds the limit, and returns how many were accepted.
    fn count_accepted(limiter: &mut FrameRateLimiter, kind: u8, length: usize) -> usize {
        let frame = encode_frame(kind, 0, length);
        let is_accepted = |_: &_| limiter.receive(&frame, Instant::now()).is_ok();
        let count = (0..100_000).take_while(is_accepted).count();
        limiter.payload_remaining = 0;
        assert!(!limiter.is_server_draining);
        count
    }

    #[test]
    fn frame_costs_its_length_or_64_bytes() {
        for (length, count) in [(0, 1024), (64, 1024), (1024, 64)] {
            assert_eq!(count_accepted(&mut create_limiter(0), PING, length), count);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn credit_refills_at_four_frames_per_second_up_to_limit() {
        let mut limiter = create_limiter(0);
        for (seconds, count) in [(0, 1024), (10, 40), (10_000, 1024)] {
            tokio::time::advance(Duration::from_secs(seconds)).await;
            assert_eq!(count_accepted(&mut limiter, PING, 8), count);
        }
    }

    #[test]
    fn only_open_streams_accumulate_credit() {
        assert_eq!(count_accepted(&mut create_limiter(3), DATA, 0), 4 * 1024);
        let mut limiter = create_limiter(0);
        for _ in 0..100 {
            assert!(limiter.open_stream());
            limiter.record_upload(1 << 20);
            limiter.close_stream(true);
        }
        assert_eq!(count_accepted(&mut limiter, DATA, 1), 2048);
    }

    #[test]
    fn body_credit_is_window_plus_bytes_read() {
        let mut limiter = create_limiter(1);
        limiter.record_body_read(10 * 1024);
        limiter.close_stream(false);
        assert_eq!(count_accepted(&mut limiter, DATA, 1024), 256 + 10 + 128);
    }

    #[test]
    fn upload_adds_credit_for_window_updates() {
        let mut limiter = create_limiter(0);
        limiter.record_upload(1);
        limiter.record_upload(10 * 1024);
        assert_eq!(count_accepted(&mut limiter, PING, 8), 1024);
        assert_eq!(count_accepted(&mut limiter, WINDOW_UPDATE, 4), 22);
    }

    #[test]
    fn upload_adds_credit_for_one_ping_per_16_kib_up_to_limit() {
        let mut limiter = create_limiter(1);
        for (upload_bytes, count) in [(0, 2048), (160 << 10, 10), (1 << 30, 2048)] {
            limiter.record_upload(upload_bytes);
            assert_eq!(count_accepted(&mut limiter, PING, 8), count);
        }
    }

    #[test]
    fn partial_settings_frame_is_not_reported() {
        let mut limiter = create_limiter(0);
        for byte in encode_frame(SETTINGS, 0, 6) {
            assert!(!limiter.has_settings);
            limiter.receive(&[byte], Instant::now()).unwrap();
        }
        assert!(limiter.has_settings);
    }

    #[test]
    fn result_is_independent_of_read_boundaries() {
        let (now, mut failure_count) = (Instant::now(), 0);
        for seed in 0..300 {
            let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), Vec::new());
            for _ in 0..rng.usize(..200) {
                let kind = rng.choice([DATA, DATA, rng.clone().u8(..12)]).unwrap();
                let max_length = rng.choice([0, 9, 300, 40_000]).unwrap();
                bytes.extend(encode_frame(kind, rng.u8(..), rng.usize(..=max_length)));
            }
            bytes.truncate(bytes.len().saturating_sub(rng.usize(..20)));
            let receive_all = |read_size: usize| {
                let mut limiter = FrameRateLimiter::new(now);
                limiter.open_stream();
                limiter.record_upload(1);
                let mut reads = bytes.chunks(read_size);
                let result = reads.try_for_each(|read| limiter.receive(read, now));
                (result, limiter)
            };
            let expected = receive_all(usize::MAX);
            failure_count += usize::from(expected.0.is_err());
            for read_size in [rng.usize(1..20), rng.usize(20..20_000)] {
                assert_eq!(receive_all(read_size), expected, "seed {seed}");
            }
        }
        assert!((30..270).contains(&failure_count), "{failure_count}");
    }
}
