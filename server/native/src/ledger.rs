//! Counts what calls hold, in all, by connection and by caller. See `transport/ledger.py`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

/// Something that there is a limited amount of. These are the fields of `interface.Held`.
#[derive(Clone, Copy, PartialEq)]
pub enum Resource {
    Bytes,
    Requests,
    Streams,
}

const RESOURCES: usize = 3;

/// An amount of each `Resource`.
pub type Held = [usize; RESOURCES];

pub struct Ledger {
    limits: Held,
    held: Mutex<Held>,
    /// Bytes past their connection's share, which `held` leaves out.
    overdraft: AtomicUsize,
}

/// One connection's part of a ledger. `held` changes only under the ledger's lock.
pub struct Account {
    ledger: Arc<Ledger>,
    held: Arc<[AtomicUsize; RESOURCES]>,
    /// Is charged as well.
    caller: Option<Arc<Share>>,
}

/// One caller's part of a ledger, over all its connections.
#[derive(Default)]
pub struct Share {
    pub weight: Mutex<f64>,
    held: [AtomicUsize; RESOURCES],
}

/// An amount that is given back when this is dropped.
pub struct Charge {
    account: Arc<Account>,
    resource: Resource,
    counted: usize,
    overdraft: usize,
}

impl Ledger {
    pub fn new(limits: Held) -> Arc<Self> {
        Arc::new(Self { limits, held: Mutex::default(), overdraft: Default::default() })
    }

    pub fn open_account(self: &Arc<Self>) -> Arc<Account> {
        Arc::new(Account { ledger: self.clone(), held: Default::default(), caller: None })
    }

    pub fn totals(&self) -> Held {
        let [bytes, requests, streams] = *self.held.lock();
        [bytes + self.overdraft.load(Relaxed), requests, streams]
    }
}

impl Account {
    pub fn with_caller(&self, share: Arc<Share>) -> Arc<Self> {
        Arc::new(Self { ledger: self.ledger.clone(), held: self.held.clone(), caller: Some(share) })
    }

    pub fn weight(&self) -> f64 {
        self.caller.as_ref().map_or(1.0, |share| *share.weight.lock())
    }

    /// The most that it can take, and still hold no more than its share of what stays free.
    fn room(&self, held: &Held, resource: Resource) -> usize {
        let index = resource as usize;
        let free = (self.ledger.limits[index] + 1).saturating_sub(held[index]);
        let room = free.saturating_sub(self.held[index].load(Relaxed)) / 2;
        let Some(share) = &self.caller else { return room };
        let (weight, own) = (self.weight(), share.held[index].load(Relaxed));
        room.min(((weight * free as f64 - own as f64) / (weight + 1.0)) as usize)
    }

    fn counters(&self, resource: Resource) -> impl Iterator<Item = &AtomicUsize> {
        let callers = self.caller.iter().map(move |share| &share.held[resource as usize]);
        callers.chain([&self.held[resource as usize]])
    }

    pub fn nothing(self: &Arc<Self>, resource: Resource) -> Charge {
        Charge { account: self.clone(), resource, counted: 0, overdraft: 0 }
    }

    pub fn charge(self: &Arc<Self>, resource: Resource, amount: usize) -> Option<Charge> {
        let mut charge = self.nothing(resource);
        charge.grow(amount).then_some(charge)
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        bytes <= self.room(&self.ledger.held.lock(), Resource::Bytes)
    }

    pub fn connection_id(&self) -> usize {
        Arc::as_ptr(&self.held) as usize
    }
}

impl Charge {
    pub fn grow(&mut self, amount: usize) -> bool {
        self.grow_beside(self.counted, amount)
    }

    /// A second charge for the same request, which is alone if this one is.
    pub fn sibling(&self, amount: usize) -> Option<Charge> {
        let mut charge = self.account.nothing(self.resource);
        charge.grow_beside(self.counted, amount).then_some(charge)
    }

    /// For bytes that exist already. Those past the connection's share take no room from others.
    pub fn force(&mut self, amount: usize) {
        let account = self.account.clone();
        let mut held = account.ledger.held.lock();
        let counted = amount.min(account.room(&held, self.resource));
        self.add(&mut held, amount, counted);
    }

    /// Moves up to `amount` into a charge of its own.
    pub fn split_off(&mut self, amount: usize) -> Charge {
        let mut part = self.account.nothing(self.resource);
        part.counted = amount.min(self.counted);
        part.overdraft = (amount - part.counted).min(self.overdraft);
        self.counted -= part.counted;
        self.overdraft -= part.overdraft;
        part
    }

    pub fn amount(&self) -> usize {
        self.counted + self.overdraft
    }

    fn grow_beside(&mut self, own: usize, amount: usize) -> bool {
        let (account, index) = (self.account.clone(), self.resource as usize);
        let mut held = account.ledger.held.lock();
        let (limit, total) = (account.ledger.limits[index], held[index]);
        let counted = if amount <= account.room(&held, self.resource) {
            amount
        } else if total == own && self.resource == Resource::Bytes {
            (limit / 2).saturating_sub(total).min(amount)
        } else {
            return false;
        };
        self.add(&mut held, amount, counted);
        true
    }

    fn add(&mut self, held: &mut Held, amount: usize, counted: usize) {
        held[self.resource as usize] += counted;
        for counter in self.account.counters(self.resource) {
            counter.fetch_add(counted, Relaxed);
        }
        self.account.ledger.overdraft.fetch_add(amount - counted, Relaxed);
        self.counted += counted;
        self.overdraft += amount - counted;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut held = self.account.ledger.held.lock();
        held[self.resource as usize] -= self.counted;
        for counter in self.account.counters(self.resource) {
            counter.fetch_sub(self.counted, Relaxed);
        }
        self.account.ledger.overdraft.fetch_sub(self.overdraft, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::Resource::{Bytes, Requests};
    use super::*;

    #[test]
    fn a_connection_never_holds_more_than_is_left_for_others() {
        let ledger = Ledger::new([1000, 40, 0]);
        let (greedy, other) = (ledger.open_account(), ledger.open_account());
        let held: Vec<_> = (0..40).map_while(|_| greedy.charge(Requests, 1)).collect();
        assert_eq!(held.len(), 20);
        assert!(other.charge(Requests, 1).is_some());
        drop(held);
        assert_eq!(ledger.totals(), [0, 0, 0]);
    }

    #[test]
    fn a_lone_request_fits_whatever_its_size_and_leaves_half() {
        let ledger = Ledger::new([1000; RESOURCES]);
        let (first, second) = (ledger.open_account(), ledger.open_account());
        let request = first.charge(Bytes, 10).unwrap();
        let reply = request.sibling(5000).unwrap();
        assert_eq!(ledger.totals()[0], 5010);
        assert!(request.sibling(1).is_none());
        assert!(second.charge(Bytes, 251).is_none());
        assert!(second.charge(Bytes, 250).is_some());
        drop((request, reply));
        assert_eq!(ledger.totals()[0], 0);
    }

    #[test]
    fn forced_bytes_fill_their_own_share_and_no_more() {
        let ledger = Ledger::new([1000; RESOURCES]);
        let (deaf, other) = (ledger.open_account(), ledger.open_account());
        let mut request = deaf.charge(Bytes, 400).unwrap();
        let mut reply = request.split_off(300);
        assert_eq!((request.amount(), reply.amount(), ledger.totals()[0]), (100, 300, 400));
        (0..10).for_each(|_| reply.force(400));
        assert_eq!(ledger.totals()[0], 4400);
        assert!(!deaf.has_room(1) && other.has_room(250));
        drop((request, reply));
        assert!(ledger.totals()[0] == 0 && deaf.has_room(500));
    }
}
