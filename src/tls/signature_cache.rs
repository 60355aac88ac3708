//! Caches the signatures on intermediate certificates that have been verified.
//!
//! A few intermediates issue most of the web's certificates. A cache hit skips only the signature
//! computation, and needs the same algorithm, key, message and signature. Every other check of the
//! chain still runs.

use std::sync::{LazyLock, Mutex};

use hashlink::LruCache;
use rustls_pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm,
};

use crate::runtime::lock;

/// A key is the algorithm's two identifiers, the public key, the message and the signature. A
/// signature's validity depends on nothing else, so all clients of a process share the cache.
static VERIFIED_SIGNATURES: LazyLock<Mutex<LruCache<[Vec<u8>; 5], ()>>> =
    LazyLock::new(|| Mutex::new(LruCache::new(MAX_SIGNATURES)));

/// Calls `verify` with wrappers of `algorithms` that cache the signatures on `intermediates`.
pub(super) fn verify_with_cache<T>(
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    intermediates: &[CertificateDer<'_>],
    verify: impl FnOnce(&[&dyn SignatureVerificationAlgorithm]) -> T,
) -> T {
    let wrap_algorithm = |&algorithm| CachingAlgorithm {
        algorithm,
        intermediates,
    };
    let wrappers: Vec<_> = algorithms.iter().map(wrap_algorithm).collect();
    verify(&Vec::from_iter(wrappers.iter().map(|wrapper| wrapper as _)))
}

#[derive(Debug)]
struct CachingAlgorithm<'a> {
    algorithm: &'a dyn SignatureVerificationAlgorithm,
    intermediates: &'a [CertificateDer<'a>],
}

impl SignatureVerificationAlgorithm for CachingAlgorithm<'_> {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        // A certificate ends with its signature. A leaf's seldom repeats, so it is not cached.
        let is_intermediate = self
            .intermediates
            .iter()
            .any(|der| der.ends_with(signature));
        if !is_intermediate || key.len() + message.len() + signature.len() > MAX_ENTRY_BYTES {
            return self.algorithm.verify_signature(key, message, signature);
        }

        let (key_id, signature_id) = (self.public_key_alg_id(), self.signature_alg_id());
        let entry = [&*key_id, &*signature_id, key, message, signature].map(<[u8]>::to_vec);
        if lock(&VERIFIED_SIGNATURES).get(&entry).is_none() {
            self.algorithm.verify_signature(key, message, signature)?;
            lock(&VERIFIED_SIGNATURES).insert(entry, ());
        }
        Ok(())
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}

const MAX_SIGNATURES: usize = 256;
const MAX_ENTRY_BYTES: usize = 4096;

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use rustls_pki_types::alg_id;

    use super::*;

    #[test]
    fn cache_hit_requires_identical_valid_intermediate_signature() {
        let [p256, p384] =
            [alg_id::ECDSA_P256, alg_id::ECDSA_P384].map(|id| MockAlgorithm(id, 0.into()));
        let chain = [b"certificate, good".as_slice().into()];
        let verify = |mock: &MockAlgorithm, key: &str, message: &str, signature: &str| {
            let result = verify_with_cache(&[mock], &chain, |wrappers| {
                wrappers[0].verify_signature(key.as_ref(), message.as_ref(), signature.as_ref())
            });
            (result.is_ok(), mock.1.swap(0, Relaxed))
        };

        assert_eq!(verify(&p256, "key", "message", "good"), (true, 1));
        assert_eq!(verify(&p256, "key", "message", "good"), (true, 0));
        assert_eq!(verify(&p384, "key", "message", "good"), (true, 1));
        assert_eq!(verify(&p256, "other", "message", "good"), (true, 1));
        assert_eq!(verify(&p256, "key", "other", "good"), (true, 1));
        assert_eq!(verify(&p256, "keym", "essage", "good"), (true, 1));
        let large = "x".repeat(MAX_ENTRY_BYTES);
        for _ in 0..2 {
            assert_eq!(verify(&p256, "key", "message", "od"), (false, 1));
            assert_eq!(verify(&p256, "key", "message", "good leaf"), (true, 1));
            assert_eq!(verify(&p256, "key", &large, "good"), (true, 1));
        }
        for message in 0..MAX_SIGNATURES {
            verify(&p256, "key", &message.to_string(), "good");
        }
        assert_eq!(verify(&p256, "key", "message", "good"), (true, 1));
    }

    /// Holds the public key's algorithm identifier and a count of verifications.
    #[derive(Debug)]
    struct MockAlgorithm(AlgorithmIdentifier, AtomicUsize);

    impl SignatureVerificationAlgorithm for MockAlgorithm {
        fn verify_signature(&self, _: &[u8], _: &[u8], sig: &[u8]) -> Result<(), InvalidSignature> {
            self.1.fetch_add(1, Relaxed);
            let is_valid = sig.starts_with(b"good");
            is_valid.then_some(()).ok_or(InvalidSignature)
        }

        fn public_key_alg_id(&self) -> AlgorithmIdentifier {
            self.0
        }

        fn signature_alg_id(&self) -> AlgorithmIdentifier {
            alg_id::ECDSA_SHA256
        }
    }
}
