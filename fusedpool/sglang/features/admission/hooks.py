"""Hands SGLang's admission pass to an `Admission`, and tells that of arrivals, retractions and finishes."""

from functools import partial
from typing import Any

from fusedpool.sglang import Hooks, Method, hooks_on
from fusedpool.sglang.counts import counts_of
from fusedpool.sglang.features import Feature
from fusedpool.sglang.features.admission.passes import Admission, Plan
from fusedpool.sglang.protocols import Batch, HasAllocator, Req, Scheduler


class AdmissionFeature(Feature):
    def hooks(self) -> Hooks:
        scheduler_hooks = _get_new_batch_prefill_raw, get_prefill_adder_class, _add_request_to_queue
        return {
            **hooks_on("managers.scheduler.Scheduler", *scheduler_hooks),
            **hooks_on("managers.schedule_batch", retract_decode),
            **hooks_on("managers.scheduler_components.request_retirer.RequestRetirer", release),
        }

    def compare_with_stock(self) -> None:
        from fusedpool.sglang.features.admission.comparison import compare_adders

        compare_adders()

    def start(self, scheduler: Scheduler) -> None:
        allocator = scheduler.token_to_kv_pool_allocator
        if admission_of(scheduler) is None:  # `state_slots` brings its own.
            allocator.fusedpool_admission = Admission(scheduler, counts_of(allocator, scheduler.tree_cache))

    def figures(self, scheduler: Scheduler) -> dict[str, Any]:
        return admission.figures() if (admission := admission_of(scheduler)) else {}


FEATURE = AdmissionFeature


def admission_of(owner: HasAllocator) -> Admission | None:
    return getattr(owner.token_to_kv_pool_allocator, "fusedpool_admission", None)


def _get_new_batch_prefill_raw(original: Method, scheduler: Scheduler, *, running_batch: Batch, **kwargs: Any) -> Any:
    """Admission says when SGLang is to look at the queue."""
    if (scheduler.waiting_queue or not running_batch.reqs) and (admission := admission_of(scheduler)):
        ask_sglang: partial[Plan] = partial(original, scheduler, running_batch=running_batch, **kwargs)
        return admission.plan_prefill(ask_sglang, running_batch)
    return original(scheduler, running_batch=running_batch, **kwargs)


def get_prefill_adder_class(original: Method, scheduler: Scheduler) -> Any:
    stock, admission = original(scheduler), admission_of(scheduler)
    return admission.adder_class(stock) if admission else stock


def _add_request_to_queue(original: Method, scheduler: Scheduler, req: Req, *args: Any, **kwargs: Any) -> Any:
    if admission := admission_of(scheduler):
        admission.note_queued(req, retracted=kwargs.get("is_retracted", False))
    return original(scheduler, req, *args, **kwargs)


def retract_decode(original: Method, *, batch: Batch, **kwargs: Any) -> Any:
    """Queue a request again where SGLang would abort it for memory that others hold."""
    ending = [req for req in batch.reqs if req.to_finish is not None]  # such as by their clients' aborts
    retracted, ratio, aborted = original(batch=batch, **kwargs)
    if aborted and (admission := admission_of(batch)):
        retracted += admission.reprieve(aborted, ending)
    return retracted, ratio, aborted


def release(original: Method, retirer: Any, req: Req, *args: Any, **kwargs: Any) -> Any:
    """The forecast learns from where requests end."""
    if admission := admission_of(retirer.tree_cache):
        admission.note_finish(req)
    return original(retirer, req, *args, **kwargs)
