//! The memory that a request reserves, when it is admitted, for each reply of a member that it will have open.
//!
//! A slot is what a reply of usual objects needs in order to make progress. Whatever is more, a wider window or a large
//! object, is taken from the budget while the reply is read.

use crate::net::{
    http2::{InitialWindow, ReadAhead},
    kube_http::Request,
    memory::{Account, Allowance},
};

/// The windows that the replies of one merge start with together. Each then grows if its reader keeps up.
const SHARED_WINDOW_BYTES: usize = 32 << 20;

/// The sizes for one kind of reply.
#[derive(Clone, Copy)]
pub struct Slot {
    /// The futures, tasks and protocol state of the exchange.
    state: usize,
    /// What is read into, for a reply that flagship parses.
    buffer: usize,
    min_window: usize,
    max_window: usize,
    start: InitialWindow,
}

impl Slot {
    /// A reply that is passed on unchanged, and is no list.
    pub const FORWARDED: Self = Self {
        state: 16 << 10,
        buffer: 0,
        min_window: 16 << 10,
        max_window: 16 << 20,
        start: InitialWindow::UpTo(1 << 20),
    };
    /// A list or a large document that is read as a whole, or passed on unchanged.
    pub const DOWNLOAD: Self = Self { start: InitialWindow::WIDE, ..Self::FORWARDED };
    /// A watch or log that is passed on unchanged.
    pub const FORWARDED_STREAM: Self =
        Self { state: 12 << 10, buffer: 0, min_window: 8 << 10, max_window: 16 << 20, start: InitialWindow::Smallest };
    /// One member's part of a merged list.
    pub const LIST: Self = Self { state: 8 << 10, buffer: 160 << 10, min_window: 32 << 10, ..Self::DOWNLOAD };
    /// A reply that is expected to be short.
    pub const SMALL: Self = Self {
        state: 8 << 10,
        buffer: 32 << 10,
        min_window: 16 << 10,
        max_window: 1 << 20,
        start: InitialWindow::Smallest,
    };
    /// The initial events of one member in a merged watch.
    pub const REPLAY: Self = Self { max_window: 16 << 20, start: InitialWindow::WIDE, ..Self::SMALL };
    /// A reply that may be idle for long, or be dropped unread: one member's part of a merged watch, for one.
    pub const NARROW: Self =
        Self { state: 4 << 10, buffer: 0, min_window: 4 << 10, max_window: 16 << 20, start: InitialWindow::Smallest };

    pub const fn bytes(self) -> usize {
        self.state + self.buffer + self.min_window
    }

    /// This slot for one of so many `replies` that are open at once.
    pub fn among(self, replies: usize) -> Self {
        let InitialWindow::UpTo(alone) = self.start else { return self };
        Self { start: InitialWindow::UpTo(alone.min(SHARED_WINDOW_BYTES / replies.max(1))), ..self }
    }

    /// This slot for a reply of about `bytes`, which should arrive whole before it is read.
    pub fn holding(self, bytes: usize) -> Self {
        Self { start: InitialWindow::Exactly(bytes), max_window: Self::DOWNLOAD.max_window, ..self }
    }

    /// Sets the flow-control window of the reply to `request`.
    pub fn size_window(self, request: &mut Request, account: &Account) {
        let Self { min_window: min, max_window: max, start, .. } = self;
        request.extensions_mut().insert(ReadAhead { account: account.clone(), min, max, start });
    }

    /// The allowance of the buffer that the reply is read into.
    pub fn allowance(self, account: &Account) -> Allowance {
        Allowance::new(account, self.buffer)
    }
}
