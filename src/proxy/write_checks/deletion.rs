//! Deleting an object that cannot be read skips its finalizers, and so needs a verb of its own.

use super::Write;
use crate::model::{Failure, Refusal, Verb};
use crate::proxy::delete_options::DeleteOptions;

impl Write<'_> {
    /// `options` is `None` if they are malformed.
    pub(super) async fn check_deletion(
        &self,
        options: Option<DeleteOptions>,
    ) -> Result<(), Refusal> {
        if options.as_ref().is_some_and(|options| options.is_unsafe != Some(true)) {
            return Ok(());
        }
        let unsafely = self.open.api().with_verb(Verb::UnsafeDelete);
        match self.open.denial(self.access, &unsafely).await? {
            None => Ok(()),
            Some(refusal) if options.is_some() => Err(refusal),
            Some(_) => Err(Failure::BadRequest.because(
                "a deletion's options must be DeleteOptions in JSON, YAML, protobuf or CBOR, as its \
                 Content-Type says",
            )),
        }
    }
}
