//! The verbs of RBAC.

/// A closed set, so that no caller can invent a metric label or the verb `use`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
    Proxy,
    // kube-apiserver names a request outside the resource paths by its method.
    Head,
    Post,
    Put,
    Options,
    // The rest appear only in reviews, never in a request. `use` is for using a cluster at all.
    Use,
    Impersonate,
    Escalate,
    Bind,
    Approve,
    Sign,
    Attest,
    UnsafeDelete,
    UpdateFromAnyNode,
    PatchFromAnyNode,
    Every,
}

impl Verb {
    pub const ALL: [Self; Self::COUNT] = {
        use Verb::*;
        [
            Get,
            List,
            Watch,
            Create,
            Update,
            Patch,
            Delete,
            DeleteCollection,
            Proxy,
            Head,
            Post,
            Put,
            Options,
            Use,
            Impersonate,
            Escalate,
            Bind,
            Approve,
            Sign,
            Attest,
            UnsafeDelete,
            UpdateFromAnyNode,
            PatchFromAnyNode,
            Every,
        ]
    };
    pub const COUNT: usize = Self::Every as usize + 1;

    /// The verb of a question about a resource. An unknown one is taken for `*`, which a grant
    /// covers only if it covers every verb.
    pub fn asked_about(text: &str) -> Self {
        Self::ALL.into_iter().find(|verb| verb.as_str() == text).unwrap_or(Self::Every)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::DeleteCollection => "deletecollection",
            Self::Proxy => "proxy",
            Self::Head => "head",
            Self::Post => "post",
            Self::Put => "put",
            Self::Options => "options",
            Self::Use => "use",
            Self::Impersonate => "impersonate",
            Self::Escalate => "escalate",
            Self::Bind => "bind",
            Self::Approve => "approve",
            Self::Sign => "sign",
            Self::Attest => "attest",
            Self::UnsafeDelete => "unsafe-delete-ignore-read-errors",
            Self::UpdateFromAnyNode => "arbitrary-node:update",
            Self::PatchFromAnyNode => "arbitrary-node:patch",
            Self::Every => "*",
        }
    }
}
