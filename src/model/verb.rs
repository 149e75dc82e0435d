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
    // The verb for using a cluster at all. It appears only in reviews, never in a request.
    Use,
    Impersonate,
}

impl Verb {
    pub const COUNT: usize = Self::Impersonate as usize + 1;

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
        }
    }
}
