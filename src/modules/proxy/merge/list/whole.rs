//! Serving a list without pages. Items come from whichever member has some, in the order that [`Turns`] gives.

use std::sync::Arc;

use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;

use super::{Chunks, Forms, Freshness, ListWriter, MemberFreshness, Part, admit, keep_one_form};
use crate::{
    modules::proxy::{
        call::from_member,
        json::Envelope,
        merge::{
            MAX_OPEN_LISTS, Merge,
            fanout::{ask_member, gather, gather_bytes},
            reader::ListReader,
            tools,
            turns::{Turn, Turns},
            version::{MemberOrigin, Position},
        },
        slot::Slot,
        views::ViewMember,
    },
    net::kube_http::{ApiError, accept::JsonAccept},
};

/// How many pages a member may make of a list at version 0.
const MAX_PAGES: usize = 10_000;

/// What the members' parts of one list share.
struct WholeList {
    merge: Merge,
    accept: JsonAccept,
    freshness: Freshness,
    /// The caller's limit on a list at version 0. Members ignore it while their caches are ready. While those are not,
    /// they answer in pages with it, and with 429 without.
    limit: u64,
}

/// What a member has answered before the reply's headers are sent.
struct FirstAnswer {
    form: Arc<Envelope>,
    content: Content,
}

enum Content {
    /// The member has no items at this version.
    Empty(String),
    Open(Box<ListReader>),
    /// The member has items, and is asked for them once there is a slot.
    Deferred,
}

pub async fn serve(merge: Merge, accept: JsonAccept, limit: u64) -> Result<Chunks, ApiError> {
    let members = merge.members();
    admit(&merge, gather_bytes(&merge.call, members.len(), Slot::LIST)).await?.keep();
    let list = WholeList { freshness: Freshness::of(&merge)?, merge, accept, limit };
    let call = &list.merge.call;

    // Warnings are headers, so even the members that there is no slot for yet have to be heard now.
    let first_deferred = members.get(MAX_OPEN_LISTS);
    let forms = Forms::default();
    let ask = async |member: ViewMember, origin| {
        let is_deferred = first_deferred.is_some_and(|first| member.order() >= first.order());
        let freshness = list.freshness.on(origin)?;
        let mut reader = if is_deferred {
            list.open(&member, freshness.for_paging(), 1, "", Slot::SMALL).await?
        } else {
            list.open(&member, freshness, limit, "", Slot::LIST.among(members.len().min(MAX_OPEN_LISTS))).await?
        };
        let is_empty = !reader.has_item().await? && reader.continue_token().is_empty();
        let form = forms.share(call, reader.envelope()).await?;
        let content = match (is_empty, is_deferred) {
            (true, _) => Content::Empty(reader.version().to_owned()),
            (_, true) => Content::Deferred,
            _ => Content::Open(Box::new(reader)),
        };
        Ok(FirstAnswer { form, content })
    };
    let mut gathered = gather(call, &members, ask).await?;
    keep_one_form(&mut gathered, |answer| &answer.form);
    gathered.enforce_policy(call, list.merge.policy())?;

    let mut writer = ListWriter::new(&list.accept.form, gathered.answers.iter().map(|answer| &*answer.value.form));
    let mut positions = Vec::new();
    let mut non_empty = Vec::new();
    for answer in gathered.answers {
        match answer.value.content {
            Content::Empty(version) => positions.push(answer.origin.at(version)),
            Content::Open(reader) => non_empty.push((answer.member, Some((answer.origin, *reader)))),
            Content::Deferred => non_empty.push((answer.member, None)),
        }
    }
    let with_items: Vec<_> = non_empty.iter().map(|(member, _)| member.clone()).collect();
    tools::check_sources(&list.merge, &with_items)?;

    let head = writer.head();
    let sending = Arc::new(Sending { list, turns: Arc::default(), writer: writer.into(), positions: positions.into() });
    let parts = (0..with_items.len()).rev().zip(non_empty);
    let parts = parts.map(|(later, (member, opened))| sending.clone().part(member, opened, later));
    let items = stream::select_all(parts);
    Ok(stream::iter([Ok(head)]).chain(items).chain(stream::once(async move { Ok(sending.tail()) })).boxed())
}

impl WholeList {
    async fn open(
        &self,
        member: &ViewMember,
        freshness: MemberFreshness<'_>,
        limit: u64,
        token: &str,
        slot: Slot,
    ) -> Result<ListReader, ApiError> {
        let response = self.merge.fetch_collection(member, &self.accept.header, slot, |query| {
            freshness.apply(query, limit).set("continue", token)
        });
        ListReader::open_validated(response.await?, slot.allowance(&self.merge.call.account)).await
    }

    /// Opens a member's list after the headers have gone, from its start or from one of its own tokens.
    async fn open_later(
        &self,
        member: &ViewMember,
        token: &str,
        slot: Slot,
    ) -> Result<(MemberOrigin, ListReader), ApiError> {
        let open = |origin| async move {
            let freshness = if token.is_empty() { self.freshness.on(origin)? } else { MemberFreshness::default() };
            self.open(member, freshness, self.limit, token, slot).await
        };
        let answer = Box::pin(ask_member(&self.merge.call, member, open)).await.map_err(from_member(member))?;
        Ok((answer.origin, answer.value))
    }
}

/// A list whose head has been sent.
struct Sending {
    list: WholeList,
    turns: Arc<Turns>,
    writer: Mutex<ListWriter>,
    /// Those of the members that are finished.
    positions: Mutex<Vec<Position>>,
}

/// One member's part while it is being sent.
struct RunningPart {
    sending: Arc<Sending>,
    member: ViewMember,
    origin: MemberOrigin,
    part: Part,
    turn: Turn,
    pages: usize,
}

impl Sending {
    /// The chunks of one member's items. `later` is how many members come after it.
    fn part(
        self: Arc<Self>,
        member: ViewMember,
        opened: Option<(MemberOrigin, ListReader)>,
        later: usize,
    ) -> BoxStream<'static, Result<Bytes, ApiError>> {
        let opened = opened.map(Box::new);
        let begin = async move {
            let slot = Slot::LIST.among(MAX_OPEN_LISTS.min(later + 1));
            let open = || async { self.list.open_later(&member, "", slot).await.map(Box::new) };
            let (opened, turn) = self.turns.take(opened, open).await?;
            let (origin, reader) = *opened;
            let part = self.fit(&member, reader)?;
            let running = Box::new(RunningPart { sending: self, member, origin, part, turn, pages: 1 });
            let next =
                |mut running: Box<RunningPart>| async { Ok(running.next_items().await?.map(|items| (items, running))) };
            Ok::<_, ApiError>(stream::try_unfold(running, next).boxed())
        };
        stream::once(begin).try_flatten().boxed()
    }

    fn fit(&self, member: &ViewMember, reader: ListReader) -> Result<Part, ApiError> {
        let writer = self.writer.lock();
        if !writer.fits(reader.envelope()) {
            return Err(from_member(member)(ApiError::bad_gateway("its list has changed its form")));
        }
        Ok(writer.part(member.clone(), reader, self.list.merge.stamp()))
    }

    fn tail(&self) -> Bytes {
        let merge = &self.list.merge;
        let version = merge.call.proxy.journals.list_version(self.positions.lock().drain(..), merge.view.names);
        self.writer.lock().tail(&version, None, None)
    }
}

impl RunningPart {
    async fn next_items(&mut self) -> Result<Option<Bytes>, ApiError> {
        let Sending { list, writer, positions, .. } = &*self.sending;
        loop {
            if let (1.., items) = self.turn.read(self.part.read(u64::MAX)).await? {
                return Ok(Some(writer.lock().items(items)));
            }
            let reader = &self.part.reader;
            let token = reader.continue_token().to_owned();
            if token.is_empty() {
                writer.lock().learn(&reader.envelope().type_meta);
                positions.lock().push(self.origin.at(reader.version()));
                return Ok(None);
            }
            self.pages += 1;
            if list.limit == 0 || self.pages > MAX_PAGES {
                return Err(self.part.name_member(ApiError::bad_gateway("it paged a list unasked, or without end")));
            }
            let (_, reader) = self.turn.read(list.open_later(&self.member, &token, Slot::LIST)).await?;
            self.part = self.sending.fit(&self.member, reader)?;
        }
    }
}
