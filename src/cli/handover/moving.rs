//! One cluster's two sides, its original and its pointer, and how far it has moved between them.

use super::ManagerRules;
use super::findings::{HandoverFindings, kubectl};
use super::inventory::{Inventory, ObjectIndex, Stored};
use crate::model::{ClusterId, Labels, names};

/// The pointers that the publisher keeps, by the id of their cluster.
static PUBLISHED: ObjectIndex = ObjectIndex {
    name: "published",
    key_of: |it| it.label(names::TARGET).and(it.points_at()).map(String::from),
};

/// The value of the original's label `fleetgate.dev/handed-over`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stand {
    OnOriginal,
    Pending,
    OnPointer,
}

pub struct ClusterMove {
    pub id: ClusterId,
    pub is_back: bool,
    pub stand: Stand,
    pub original: Side,
    /// `None` before the cluster is published.
    pub pointer: Option<Side>,
    /// Each set of labels that the pointer may have while it is not to be deployed to.
    pub bare_pointer: [Labels; 2],
}

pub struct Side {
    pub role: &'static str,
    pub object: Stored,
    /// Its labels while the manager is to deploy through it.
    pub labels: Labels,
}

impl Stand {
    pub fn label(self) -> Option<&'static str> {
        match self {
            Self::OnOriginal => None,
            Self::Pending => Some("pending"),
            Self::OnPointer => Some("true"),
        }
    }
}

impl ClusterMove {
    /// The error is the rest of a sentence about the cluster.
    pub fn read<M: ManagerRules>(
        inventory: &Inventory,
        id: &ClusterId,
        is_back: bool,
    ) -> Result<Self, String> {
        let kind = M::CLUSTER_KINDS.iter().find(|(source, _)| *source == id.source());
        let original = kind.and_then(|(_, kind)| inventory.get(kind, id.namespace(), id.name()));
        let original = original.filter(|it| it.points_at().is_none());
        let original = original.ok_or_else(|| format!("is not one of {}'s own", M::NAME))?;
        let stands = [Stand::OnOriginal, Stand::Pending, Stand::OnPointer];
        let stand = stands.into_iter().find(|it| it.label() == original.label(names::HANDED_OVER));
        let stand = stand.ok_or_else(|| {
            format!("has a label {} that is neither pending nor true", names::HANDED_OVER)
        })?;
        let pointers = pointers_at::<M>(inventory, id);
        let pointer = pointers.first();
        if pointers.len() > 1 {
            return Err("has more than one pointer, so it would be deployed to twice".into());
        }

        let mut labels = original.labels();
        labels.remove(names::HANDED_OVER);
        let copied = pointer.and_then(|it| it.annotation(names::COPY_LABELS)).unwrap_or_default();
        let is_copied = |key: &String| copied.split(',').any(|copied| copied == key);
        let usual = M::POINTER_LABELS.iter().copied().chain([(names::TARGET, "")]);
        let usual = || usual.map(|(key, value)| (key.into(), value.into())).collect();
        let mut bare = pointer.map_or_else(usual, Stored::labels);
        bare.retain(|key, _| !is_copied(key));
        let mut classified = M::own_labels(inventory, &labels);
        classified.extend(bare.clone());
        let mut labelled = classified.clone();
        labelled.extend(labels.clone().into_iter().filter(|(key, _)| is_copied(key)));
        Ok(Self {
            id: id.clone(),
            is_back,
            stand,
            original: Side { role: "original", object: original, labels },
            pointer: pointer.map(|it| Side {
                role: "pointer",
                object: it.clone(),
                labels: labelled,
            }),
            bare_pointer: [bare, classified],
        })
    }

    /// The side that the manager lets go of, and the side that it takes over.
    pub fn sides(&self) -> Option<(&Side, &Side)> {
        let pointer = self.pointer.as_ref()?;
        Some(if self.is_back { (pointer, &self.original) } else { (&self.original, pointer) })
    }

    /// The side that the manager lets go of. Before the cluster is published, that is the original.
    pub fn source(&self) -> &Side {
        self.sides().map_or(&self.original, |(source, _)| source)
    }

    pub fn goal(&self) -> Stand {
        if self.is_back { Stand::OnOriginal } else { Stand::OnPointer }
    }

    /// Whether the publisher has given the pointer its labels.
    pub fn is_pointer_labelled(&self) -> bool {
        self.pointer.as_ref().is_some_and(|it| it.object.annotation(names::HANDED_OVER).is_some())
    }

    /// The checks of the two objects themselves.
    pub fn check<M: ManagerRules>(&self, findings: &mut HandoverFindings) {
        let (id, original) = (&self.id, &self.original.object);
        let Some(Side { object: pointer, .. }) = &self.pointer else {
            let cause = "has no pointer; publish it once nothing else is found";
            return findings.add(id, &"The cluster", cause, None);
        };
        if pointer.annotation(names::COPY_LABELS).is_none() {
            let cause = "does not wait for a hand-over; take originalsIgnored out of its target, and \
                         run a publisher of this version";
            findings.add(id, pointer, cause, None);
        }
        if self.stand == Stand::OnOriginal && self.is_pointer_labelled() {
            let remedy = format!("{} {}=true", kubectl("label", original), names::HANDED_OVER);
            let cause = "was handed over and has lost its label, so its pointer is paused";
            return findings.add(id, original, cause, Some(remedy));
        }
        for object in [original, pointer] {
            if object.is_terminating() {
                findings.add(id, object, "is being deleted", None);
            } else if M::is_paused(object) && self.stand != self.goal() {
                findings.add(
                    id,
                    object,
                    &format!("is paused, so {} would not act on it", M::NAME),
                    None,
                );
            }
        }
    }
}

pub fn pointers_at<M: ManagerRules>(inventory: &Inventory, id: &ClusterId) -> Vec<Stored> {
    let kinds = M::CLUSTER_KINDS.iter();
    kinds.flat_map(|(_, kind)| inventory.find(kind, &PUBLISHED, id.as_str())).collect()
}
