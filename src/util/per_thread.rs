//! A value for each thread, which other threads can still read.

use thread_local::ThreadLocal;

/// Each value is boxed by its own thread, since `ThreadLocal` would put several in one cache line.
#[derive(Default)]
pub struct PerThread<T: Send>(ThreadLocal<Box<T>>);

impl<T: Default + Send + Sync> PerThread<T> {
    pub fn own(&self) -> &T {
        self.0.get_or_default()
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|value| &**value)
    }
}
