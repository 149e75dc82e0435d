//! `/fleet/v1/access/{id}`: whether a request would be let through, and if not, the rule that is
//! missing or the lock that stops it.

use std::convert::Infallible;
use std::sync::Arc;

use super::selection::parameter;
use crate::model::{AccessVerdict, ClusterId, Failure, Identity, Refusal};
use crate::proxy::access::{Caller, GrantTarget, Question};
use crate::proxy::locked;
use crate::proxy::pipeline::Pipeline;

pub async fn check(
    pipeline: &Pipeline,
    asker: &Arc<Caller>,
    cluster: ClusterId,
    query: &str,
) -> Result<AccessVerdict, Refusal> {
    let text = |name| parameter(query, name, |text| Ok::<_, Infallible>(text.to_owned()));
    let required = |name| {
        text(name)?.ok_or_else(|| Failure::BadRequest.because(format!("{name} is required")))
    };
    let verb = &required("verb")?;
    let resource = &required("resource")?;
    let namespace = &text("namespace")?.unwrap_or_default();
    let question = match resource.starts_with('/') {
        true => Question::Path { verb, path: resource },
        false => {
            let (name, subresource) = resource.split_once('/').unwrap_or((resource, ""));
            let (resource, group) = name.split_once('.').unwrap_or((name, ""));
            // A question about `namespaces` in `web` is about the Namespace `web`.
            let name = if name == "namespaces" { namespace } else { "" };
            Question::Resource { verb, group, resource, subresource, namespace, name }
        }
    };
    let request = question.request()?;

    let found = pipeline.find(&cluster, asker).await?;
    let target = GrantTarget::new(&cluster, found.as_deref());
    let groups = form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| name == "group");
    let groups = Vec::from_iter(groups.map(|(_, group)| group.into_owned()));
    let subject = match text("user")? {
        None if groups.is_empty() => asker.clone(),
        None => return Err(Failure::BadRequest.because("a group needs a user as well")),
        Some(user) => {
            // The answer shows the cluster's sets, and another user's rights.
            pipeline.access.may_use(asker, target).await?;
            if !pipeline.access.authorizer.may_review_others(asker).await? {
                return Err(Failure::Forbidden.because(format!(
                    "to ask about another user, user \"{}\" needs a ClusterRole in the management \
                     cluster with the rule {{apiGroups: [authorization.k8s.io], resources: \
                     [subjectaccessreviews], verbs: [create]}}",
                    asker.short_name()
                )));
            }
            let other = asker.asking_about(identity(user, groups));
            other.ok_or_else(|| Failure::BadRequest.because("there is no anonymous access"))?
        }
    };
    let denial = Refusal::denial(pipeline.access.check(&subject, target, &request).await)?;
    let denial = match (denial, &found) {
        (None, Some(found)) => locked::denial(&found.locks(), &cluster, &subject, &request)?,
        (denial, _) => denial,
    };
    Ok(AccessVerdict {
        allowed: denial.is_none(),
        message: denial.map(|refusal| refusal.message).unwrap_or_default(),
    })
}

/// A ServiceAccount gets the groups that its token would give it.
fn identity(user: String, mut groups: Vec<String>) -> Identity {
    let account = user.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':'));
    if let Some((namespace, _)) = account {
        groups.push("system:serviceaccounts".into());
        groups.push(format!("system:serviceaccounts:{namespace}"));
    }
    Identity { user, groups, ..Identity::default() }
}
