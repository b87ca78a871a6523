//! openraft's async runtime, built on the [`Host`]. Its tasks, randomness and watch channels all come from the host, so
//! that a simulator run replays exactly from its seed.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use floodmark_host::{Host, watch};
use openraft::async_runtime::watch::{RecvError, SendError, Watch, WatchReceiver, WatchSender};
use openraft::{AsyncRuntime, TokioRuntime};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use tokio::sync::oneshot;

tokio::task_local! {
    /// openraft spawns through static functions, so its environment travels with its tasks.
    pub static ENVIRONMENT: RuntimeEnvironment;
}

/// What the runtime's static functions need to know about the node that they run on.
#[derive(Clone)]
pub struct RuntimeEnvironment {
    pub host: Host,
    /// openraft gives up on a vote request after this long, and has no separate setting for that. The runtime
    /// recognizes those timeouts by their length, since openraft uses this one only for the calls of an election or a
    /// leadership transfer.
    pub election_timeout_min: Duration,
    /// The timeout that the runtime uses instead. A vote has to be flushed, and must still count if the disk is slow.
    pub vote_timeout: Duration,
}

/// The implementation of openraft's [`AsyncRuntime`].
#[derive(Debug)]
pub struct HostRuntime;

/// Resolves to a spawned task's result.
pub struct JoinHandle<T>(oneshot::Receiver<T>);

impl<T> Future for JoinHandle<T> {
    type Output = Result<T, Infallible>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.0.is_terminated() {
            return Poll::Pending;
        }
        match Pin::new(&mut self.0).poll(context) {
            Poll::Ready(Ok(value)) => Poll::Ready(Ok(value)),
            // A task vanishes without a result only when the machine is going down.
            Poll::Ready(Err(_)) | Poll::Pending => Poll::Pending,
        }
    }
}

impl AsyncRuntime for HostRuntime {
    type JoinError = Infallible;
    type JoinHandle<T: Send + 'static> = JoinHandle<T>;
    type Sleep = tokio::time::Sleep;
    type Instant = <TokioRuntime as AsyncRuntime>::Instant;
    type TimeoutError = tokio::time::error::Elapsed;
    type Timeout<R, T: Future<Output = R> + Send> = tokio::time::Timeout<T>;
    type ThreadLocalRng = SmallRng;
    type Mpsc = <TokioRuntime as AsyncRuntime>::Mpsc;
    type Watch = Self;
    type Oneshot = <TokioRuntime as AsyncRuntime>::Oneshot;
    type Mutex<T: Send + 'static> = <TokioRuntime as AsyncRuntime>::Mutex<T>;

    fn spawn<T: Future<Output: Send> + Send + 'static>(future: T) -> JoinHandle<T::Output> {
        let environment = ENVIRONMENT.get();
        let host = environment.host.clone();
        let (sender, receiver) = oneshot::channel();
        // Sending fails only if the handle was dropped, so that nobody wants the result.
        host.spawn(ENVIRONMENT.scope(environment, async { drop(sender.send(future.await)) })).detach();
        JoinHandle(receiver)
    }

    fn sleep(duration: Duration) -> Self::Sleep {
        TokioRuntime::sleep(duration)
    }

    fn sleep_until(deadline: Self::Instant) -> Self::Sleep {
        TokioRuntime::sleep_until(deadline)
    }

    fn timeout<R, F: Future<Output = R> + Send>(duration: Duration, future: F) -> Self::Timeout<R, F> {
        let for_vote = |environment: &RuntimeEnvironment| {
            (duration == environment.election_timeout_min).then_some(environment.vote_timeout)
        };
        TokioRuntime::timeout(ENVIRONMENT.try_with(for_vote).ok().flatten().unwrap_or(duration), future)
    }

    fn timeout_at<R, F: Future<Output = R> + Send>(deadline: Self::Instant, future: F) -> Self::Timeout<R, F> {
        TokioRuntime::timeout_at(deadline, future)
    }

    fn is_panic(never: &Infallible) -> bool {
        match *never {}
    }

    fn thread_rng() -> SmallRng {
        SmallRng::seed_from_u64(ENVIRONMENT.with(|environment| environment.host.random()))
    }

    fn new(_threads: usize) -> Self {
        Self
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, _: F) -> T {
        unreachable!("only openraft's own tests block on its runtime")
    }
}

/// Adapts the host's watch sender to openraft's trait.
pub struct Sender<T>(watch::Sender<T>);
/// Adapts the host's watch receiver to openraft's trait.
pub struct Receiver<T>(watch::Receiver<T>);

impl Watch for HostRuntime {
    type Sender<T: Send + Sync> = Sender<T>;
    type Receiver<T: Send + Sync> = Receiver<T>;
    type Ref<'a, T: Send + 'a> = watch::Ref<'a, T>;

    fn channel<T: Send + Sync>(value: T) -> (Sender<T>, Receiver<T>) {
        let sender = watch::Sender::new(value);
        let receiver = Receiver(sender.subscribe());
        (Sender(sender), receiver)
    }
}

impl<T: Send + Sync> WatchSender<HostRuntime, T> for Sender<T> {
    fn send(&self, value: T) -> Result<(), SendError<T>> {
        if !self.0.has_receivers() {
            return Err(SendError(value));
        }
        self.0.send(value);
        Ok(())
    }

    fn send_if_modified<F: FnOnce(&mut T) -> bool>(&self, modify: F) -> bool {
        self.0.send_if_modified(modify)
    }

    fn borrow_watched(&self) -> <HostRuntime as Watch>::Ref<'_, T> {
        self.0.borrow()
    }

    fn subscribe(&self) -> <HostRuntime as Watch>::Receiver<T> {
        Receiver(self.0.subscribe())
    }
}

impl<T: Send + Sync> WatchReceiver<HostRuntime, T> for Receiver<T> {
    async fn changed(&mut self) -> Result<(), RecvError> {
        self.0.changed().await.map_err(|_| RecvError(()))
    }

    fn borrow_watched(&self) -> <HostRuntime as Watch>::Ref<'_, T> {
        self.0.borrow()
    }

    fn borrow_and_update(&mut self) -> <HostRuntime as Watch>::Ref<'_, T> {
        self.0.borrow_and_update()
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
