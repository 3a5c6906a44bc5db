"""The time of a step, as a sum of products, memory traffic, the host's work and what the exchanges leave exposed."""

from tiercel.kinds.block import FP32
from tiercel.plan.hardware import COPIES_REACH, FP8_GAIN, PRODUCTS_REACH, Hardware
from tiercel.spec.costs import count_parameters, layer_weights, multiplications
from tiercel.spec.job import JobSpec

# Elements that both passes read or write outside the products: for each unit of a layer's width, of an MLP's inner
# width, of a row that goes to an expert, and for each logit.
_PER_WIDTH, _PER_INNER, _PER_DISPATCHED, _PER_LOGIT = 45, 10, 12, 3
_ATTENTION_EXTRA = 1.5  # times its counted products, for masked keys and small tiles
_UPDATE_BYTES, _GRADIENT_BYTES = 32, 12  # for a weight's update, and for its gradient in each micro-batch
_EXPERT_LAYER_HOST = 2  # times a dense layer's, on top of it
_CONTEXT_EXTRA = 1.1  # for the second pass over the recurrence, and the joints


class StepTime:
    """Of a resolved spec without phases."""

    def __init__(self, spec: JobSpec, workers: int, hardware: Hardware, per_node: int) -> None:
        self._spec, self._hardware, self._per_node, self._workers = spec, hardware, per_node, workers
        self._replicas = max(1, workers // spec.parallel.replica_size)
        self._is_half = spec.precision.mode != "32"
        self._bytes = 2 if self._is_half and hardware.name != "cpu" else FP32
        self._expert_layers = len(spec.moe.layers(spec.model)) if spec.moe else 0
        self._weights = layer_weights(spec.model, spec.moe)
        self._parameters = count_parameters(spec.model, spec.moe)
        self._tokens = spec.batch.micro_batch_size * spec.batch.seq_length / spec.parallel.context
        self.stages = stages = spec.pipeline_stages(workers)
        whole = max(self._device_s(), self._host_s()) if hardware.name != "cpu" else self._device_s() + self._host_s()
        self._turn_s = (whole + self._exchanges_s()) * max(stages.work) / sum(stages.work)
        exposed = max(0.0, self._gradient_exchange_s() - whole / stages.stages)  # it runs beside a micro-batch
        self._once_s = hardware.step_s + self._update_s() + exposed

    def rounds(self, size: int) -> int:
        """Micro-batches of each replica, in a step of that global batch size."""
        return -(-size // self._spec.batch.micro_batch_size // self._replicas)

    def __call__(self, size: int) -> float:
        return self.stages.turns(self.rounds(size)) * self._turn_s + self._once_s

    @property
    def _held(self) -> float:
        """The weights of a tensor rank, over all stages."""
        experts, parallel = self._weights.experts, self._spec.parallel
        return (self._parameters - experts + experts / parallel.expert) / parallel.tensor

    def _device_s(self) -> float:
        """A micro-batch through all stages."""
        spec, hardware, model, moe = self._spec, self._hardware, self._spec.model, self._spec.moe
        products = multiplications(model, moe, spec.batch.seq_length)
        attention = products - multiplications(model, moe, 1)
        moved = model.num_layers * _PER_WIDTH * model.hidden_size
        moved += (model.num_layers - self._expert_layers) * _PER_INNER * model.mlp_width
        if moe:
            rows = moe.router_topk * (_PER_INNER * moe.expert_width(model) + _PER_DISPATCHED * model.hidden_size)
            moved += self._expert_layers * (rows + _PER_INNER * (moe.shared_expert_size or 0))
        flops = PRODUCTS_REACH * (hardware.half_flops if self._is_half else hardware.fp32_flops)
        gain, copies = FP8_GAIN if spec.precision.fp8 and hardware.has_fp8 else 1, COPIES_REACH * hardware.bandwidth
        layers = 6 * (products / gain + _ATTENTION_EXTRA * attention) / flops + moved * self._bytes / copies
        head = model.vocabulary * (6 * model.hidden_size / flops + _PER_LOGIT * self._bytes / copies)
        extra = _CONTEXT_EXTRA if spec.parallel.context > 1 else 1
        each_token = (layers * self._passes * extra + head) / spec.parallel.tensor
        return self._tokens * each_token + self._held * _GRADIENT_BYTES / copies

    @property
    def _passes(self) -> float:
        """As a multiple of one forward and one backward pass."""
        model = self._spec.model
        return 4 / 3 if model.recompute_granularity else 1.1 if model.activations_checkpoint_recurrent else 1

    def _host_s(self) -> float:
        layers = self._spec.model.num_layers + 1 + _EXPERT_LAYER_HOST * self._expert_layers
        return layers * self._passes * self._hardware.layer_s

    def _ring_s(self, count: float, ranks: int, span: int) -> float:
        """To scatter or gather so many bytes among ranks, whose first and last are `span` workers apart."""
        is_within_a_node = self._workers <= self._per_node or self._per_node % span == 0
        speed = self._hardware.link if is_within_a_node else self._hardware.network
        return count * (ranks - 1) / ranks / (COPIES_REACH * speed)

    def _exchanges_s(self) -> float:
        """Of a micro-batch. Half of the experts' all-to-all is taken to hide behind their products."""
        model, moe, parallel = self._spec.model, self._spec.moe, self._spec.parallel
        rows = self._tokens * model.hidden_size * self._bytes * self._passes
        seconds = self._ring_s(8 * model.num_layers * rows, parallel.tensor, parallel.tensor)
        if moe:
            sent = 2 * self._expert_layers * moe.router_topk * rows / parallel.tensor
            seconds += self._ring_s(sent, parallel.expert_sizes(moe)[0], parallel.tensor * parallel.expert)
        return seconds

    def _gradient_exchange_s(self) -> float:
        """A node's workers share the traffic of a ring that leaves it."""
        parallel, experts = self._spec.parallel, self._weights.experts
        span = max(1, self._workers // parallel.pipeline)
        ranks, side_by_side = span // parallel.tensor, max(1, self._per_node // parallel.tensor)
        share = (
            (FP32 + self._bytes) / parallel.tensor / parallel.pipeline / (side_by_side if span > self._per_node else 1)
        )
        dense = self._ring_s(share * (self._parameters - experts), max(1, ranks), span)
        return dense + self._ring_s(share * experts / parallel.expert, max(1, ranks // parallel.expert), span)

    def _update_s(self) -> float:
        parallel = self._spec.parallel
        owned = self._parameters / self._workers if parallel.distributed_optimizer else self._held / parallel.pipeline
        return owned * _UPDATE_BYTES / (COPIES_REACH * self._hardware.bandwidth)


def training_seconds(spec: JobSpec, workers: int, hardware: Hardware, per_node: int) -> float:
    """Of all steps."""
    total = 0.0
    for phase in spec.phase_schedule.phases:
        step = StepTime(phase.spec, workers, hardware, per_node)
        total += sum((last - first + 1) * step(size) for first, last, size in phase.batch_stages)
    return total
