//! Puts minted credentials into a spec.

use std::collections::HashMap;
use std::sync::Arc;

use super::minter::{MintReason, Minter};
use crate::cluster::credential::{Mint, Minted};
use crate::cluster::spec::{Candidate, ClusterSpec, Fault, FaultKind};
use crate::model::KeyVerdict;

/// The last success and, if the last attempt failed, why.
#[derive(Default)]
pub struct MintProgress {
    pub minted: Option<Minted>,
    pub error: Option<String>,
}

/// For `check`: one attempt at each of the spec's mints, with nothing written anywhere.
pub async fn mint_once(minter: &Minter, spec: &ClusterSpec) -> ClusterSpec {
    let mut attempts = HashMap::new();
    for candidate in spec.candidates() {
        if let Some(mint) = &candidate.mint {
            let progress = match minter.mint(mint, candidate, MintReason::Trial).await {
                // Discard the trial's token, since the stored one is in use.
                Ok(_) if candidate.awaited_mint().is_none() => MintProgress::default(),
                Ok(minted) => MintProgress { minted: Some(minted), error: None },
                Err(failed) => MintProgress { minted: None, error: Some(failed.why) },
            };
            attempts.insert(mint.clone(), progress);
        }
    }
    fill(spec, |mint| attempts.get(mint))
}

/// Fills in the spec's minted credentials. A candidate that has none yet is left out.
pub fn fill<'a>(
    spec: &ClusterSpec,
    find: impl Fn(&Mint) -> Option<&'a MintProgress>,
) -> ClusterSpec {
    let mut filled = spec.clone();
    let mut usable = Vec::new();
    let mut first_fault = None;
    for candidate in spec.candidates() {
        let Some((mint, progress)) = candidate.mint.as_ref().and_then(|m| Some((m, find(m)?)))
        else {
            usable.push(candidate.clone());
            continue;
        };
        filled.renewal.get_or_insert((mint.kind(), progress.error.clone()));
        match &progress.minted {
            Some(minted) => usable.push(renewed(candidate, minted)),
            None if candidate.awaited_mint().is_none() => usable.push(candidate.clone()),
            None => {
                let fault = fault(mint, progress);
                filled.resolution.passed_over.extend(candidate.key.clone().map(|key| KeyVerdict {
                    secret: candidate.secret.clone(),
                    key,
                    chosen: false,
                    reason: fault.message.clone(),
                }));
                // Mark the Secret as unusable, so that a cluster which is moving to a mint keeps
                // its last good credential.
                filled.resolution.unusable.push(candidate.secret.clone());
                first_fault.get_or_insert(fault.within(&candidate.place()));
            }
        }
    }
    match first_fault {
        Some(fault) if usable.is_empty() => filled.resolution.candidates = Err(fault),
        _ if usable.is_empty() => {}
        _ => filled.resolution.candidates = Ok(usable),
    }
    filled
}

fn renewed(candidate: &Candidate, minted: &Minted) -> Candidate {
    let endpoint = match &minted.certificate {
        Some(pair) => Arc::new(candidate.endpoint.with_certificate(pair)),
        None => candidate.endpoint.clone(),
    };
    Candidate { endpoint, credential: candidate.credential.renewed(minted), ..candidate.clone() }
}

fn fault(mint: &Mint, progress: &MintProgress) -> Fault {
    let (kind, message) = match &progress.error {
        Some(error) => {
            (FaultKind::Unminted, format!("cannot get its {} credential: {error}", mint.kind()))
        }
        None => (FaultKind::Minting, format!("its first {} credential is on its way", mint.kind())),
    };
    Fault { kind, ..Fault::credential(message) }
}
