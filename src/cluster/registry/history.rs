//! How long a cluster has been in its state, and its previous fault.

use jiff::Timestamp;
use smart_default::SmartDefault;

use crate::model::{PastFault, Stage, State};

#[derive(Clone, SmartDefault)]
pub struct History {
    state: State,
    #[default(Timestamp::now())]
    pub since: Timestamp,
    /// The latest stage and message of the present state, if that is a fault.
    fault: Option<(Option<Stage>, String)>,
    pub previous_fault: Option<Box<PastFault>>,
}

impl History {
    /// Records the present state. An outage whose stage or message changes counts as the same
    /// outage.
    pub fn observe(&mut self, state: State, stage: Option<Stage>, message: &str, now: Timestamp) {
        if state != self.state {
            if let Some((stage, message)) = self.fault.take() {
                let Self { state, since, .. } = *self;
                self.previous_fault =
                    Some(Box::new(PastFault { state, stage, message, since, until: now }));
            }
            self.state = state;
            self.since = now;
        }
        if matches!(state, State::Unhealthy | State::Invalid) {
            self.fault = Some((stage, message.into()));
        }
    }
}
