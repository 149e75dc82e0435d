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
        let is_unsafe = options.map(|options| options.is_unsafe == Some(true));
        if is_unsafe == Some(false) {
            return Ok(());
        }
        let unsafely = self.open.api().with_verb(Verb::UnsafeDelete);
        match (Refusal::denial(self.require(&unsafely).await)?, is_unsafe) {
        (None, _) => Ok(()),
        (Some(refusal), Some(_)) => Err(refusal),
        (Some(_), None) => Err(Failure::BadRequest.because(
            "a deletion's options must be DeleteOptions in JSON, YAML, protobuf or CBOR, as its \
             Content-Type says",
        )),
    }
    }
}
