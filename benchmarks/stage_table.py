"""Every stage of the default recipe on a generated log of one size."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
from harness.data import InputFiles, LogSize, list_item_ids, write_generated_files, write_histories
from harness.flops import Cost, measure_cost
from harness.machine import select_native_precisions
from harness.markdown import format_row, format_table
from harness.models import BEAM, UntrainedModel, sample_training_examples
from harness.subprocesses import RemoteCall, open_subprocess, run_command
from harness.timing import measure_seconds, time_interleaved
from peers import cornac_stages
from peers.hugging_face_t5 import T5Peer, open_t5_peer

import soda_jax
from soda_jax.data.dataset import Dataset
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.runtime.mesh import Mesh

MAX_BATCH_USERS, REQUEST_COUNT, STEP_COUNT, ROUND_COUNT = 20_000, 200, 30, 3
PEER_SEARCH_BATCH_SIZE = 16  # Its fastest in speed.py.
_HEADINGS = "Stage", "Command line", "Python", "Peer", "Ratio", "Share of peak"


def _time_pair(ours: Callable[[], object], peer: Callable[[], object]) -> tuple[Cost, float]:
    """Return our median cost and the peer's median seconds."""
    with measure_cost() as cost:
        ours()
    seconds = time_interleaved({"ours": ours, "peer": peer}, ROUND_COUNT)
    our_seconds, peer_seconds = (float(np.median(durations)) for durations in seconds.values())
    return Cost(our_seconds, cost.flop_count), peer_seconds


class StageTable:
    """The command line runs first and compiles. Python then loads its functions from the cache."""

    def __init__(self, size: LogSize, parent_directory: Path, peak_flops: float):
        self._size, self._peak_flops, self._mesh = size, peak_flops, Mesh.create()
        self._run_command = partial(run_command, parent_directory)
        self._directory = parent_directory / str(size.item_count)
        self._data, self._run = self._directory / "data", self._directory / "run"
        self._directory.mkdir()

    def print_rows(self) -> None:
        print("\nGenerated: {:,} users, {:,} items, {:,} events\n".format(*self._size))
        print(format_table(_HEADINGS))
        files = write_generated_files(self._size, self._directory)
        with open_subprocess() as call_cornac:
            call_cornac(cornac_stages.import_libraries)
            dataset = self._time_preparation(files, call_cornac)
            default_model = self._time_tokenization(dataset, files.vectors, call_cornac)
        published = soda_jax.load_recipe("tiger.gin")
        shape = self._size.item_count, 4
        ids = np.random.default_rng(0).integers(published.tokenizer.codebook_size, size=shape)
        with open_t5_peer(published, ids) as call_t5:
            self._time_steps(dataset, default_model, published, call_t5)
            self._time_training_and_evaluation()
            self._time_recommendation(dataset, call_t5)
        jax.clear_caches()

    def _print_row(
        self,
        stage: str,
        ours: Cost,
        command_seconds: float | None = None,
        peer_seconds: float | None = None,
        example_count: float = 0,
    ) -> None:
        """Print durations, or with `example_count`, examples per second."""

        def format_cell(seconds: float | None) -> str:
            if seconds is None:
                return ""
            if example_count:
                return f"{example_count / seconds:,.0f}"
            return f"{seconds:.2f} s" if seconds > 0.1 else f"{1000 * seconds:.1f} ms"

        cells = map(format_cell, (command_seconds, ours.seconds, peer_seconds))
        ratio = f"{peer_seconds / ours.seconds:,.1f}" if peer_seconds else ""
        utilization = ours.flop_count / ours.seconds / self._peak_flops
        row = stage, *cells, ratio, f"{utilization:.0%}" if utilization else ""
        print(format_row(row), flush=True)

    def _time_preparation(self, files: InputFiles, call_cornac: RemoteCall) -> Dataset:
        flags = [f"--{name}={path}" for name, path in files._asdict().items()]
        self._run_command("prepare", *flags, "--split=last_item", f"--out={self._data}")
        command = self._run_command("prepare", flags[0], f"--out={self._directory / 'log-cli'}")
        prepare = soda_jax.prepare  # Resolves the lazy import before the timer starts.
        with measure_cost() as cost:
            prepare(files.interactions).save(self._directory / "log-python")
        peer_seconds = measure_seconds(call_cornac, cornac_stages.read_log, str(files.interactions))
        self._print_row("Prepare the log", cost, command.seconds, peer_seconds)
        return Dataset.load(self._data)

    def _time_tokenization(
        self, dataset: Dataset, vectors_path: Path, call_cornac: RemoteCall
    ) -> UntrainedModel:
        with measure_cost() as cost:
            model = UntrainedModel(dataset, self._mesh, "default.gin")
        config = model.recipe.tokenizer
        arguments = str(vectors_path), config.levels, config.codebook_size
        peer_seconds = measure_seconds(call_cornac, cornac_stages.run_residual_kmeans, *arguments)
        self._print_row("Vectors to IDs and initial models, compiling", cost, None, peer_seconds)
        return model

    def _time_steps(
        self,
        dataset: Dataset,
        default_model: UntrainedModel,
        published: soda_jax.Recipe,
        call_t5: Callable[..., None],
    ) -> None:
        assert published.batch_size
        histories, targets = sample_training_examples(
            dataset, published.generator.max_history, published.batch_size
        )
        (precision,) = select_native_precisions("bfloat16 autocast")
        run_peer_step = partial(call_t5, precision, T5Peer.run_steps, histories, targets)
        soda_model = UntrainedModel(dataset, self._mesh, "soda_tiger.gin", "one_pass.gin")
        for name, model in (("the default", default_model), ("one-pass SODA-T", soda_model)):
            cost, peer_seconds = _time_pair(model.create_training_job(STEP_COUNT), run_peer_step)
            target_count = STEP_COUNT * model.targets_per_step
            peer_seconds *= target_count / len(targets)
            self._print_row(f"Steps of {name}, targets/s", cost, None, peer_seconds, target_count)

    def _time_training_and_evaluation(self) -> None:
        flags = f"--data={self._data}", f"--out={self._directory / 'run-cli'}", "--gin.EPOCHS=1"
        command = self._run_command("train", *flags, "--norefit")
        with measure_cost() as cost:
            soda_jax.train(self._data, self._run, soda_jax.load_recipe(EPOCHS=1), refit=False)
        self._print_row("Train: IDs, one epoch, validation", cost, command.seconds)
        command = self._run_command("evaluate", f"--run={self._run}")
        with measure_cost() as cost:
            soda_jax.evaluate(soda_jax.Recommender(self._run))
        # XLA counts the operations of a loop body once, and search runs its body twice here.
        self._print_row("Evaluate, both ways, with baselines", Cost(cost.seconds), command.seconds)

    def _time_recommendation(self, dataset: Dataset, call_t5: Callable[..., None]) -> None:
        sequences = HeldOutSet.from_dataset(dataset, "test").histories[:MAX_BATCH_USERS]
        histories, path = list_item_ids(dataset, sequences), self._directory / "histories.jsonl"
        write_histories(path, histories)
        run_recommend = partial(self._run_command, "recommend", f"--run={self._run}")
        recommender = soda_jax.Recommender(self._run)
        search_peer = partial(call_t5, *select_native_precisions("bfloat16"), T5Peer.generate_ids)

        cost, peer_seconds = _time_pair(
            partial(recommender.recommend, histories),
            partial(search_peer, sequences[:PEER_SEARCH_BATCH_SIZE], BEAM),
        )
        peer_seconds *= len(histories) / PEER_SEARCH_BATCH_SIZE
        command = run_recommend(f"--histories={path}")
        self._print_row(
            "Recommend in a batch, users/s", cost, command.seconds, peer_seconds, len(histories)
        )

        def send_single_requests() -> None:
            for history in histories[:REQUEST_COUNT]:
                recommender.recommend([history])

        cost, peer_seconds = _time_pair(
            send_single_requests, partial(search_peer, sequences[:1], BEAM)
        )
        jobs = {
            "recommend": partial(run_recommend, f"--history={','.join(histories[0])}"),
            "help": partial(self._run_command, "--help"),
        }
        command_seconds, help_seconds = (
            float(np.median(seconds)) for seconds in time_interleaved(jobs, ROUND_COUNT).values()
        )
        request_cost = Cost(cost.seconds / REQUEST_COUNT, cost.flop_count / REQUEST_COUNT)
        self._print_row("One request, repeated", request_cost, command_seconds, peer_seconds)
        print(format_row(["`--help`", f"{help_seconds:.2f} s", "", "", "", ""]), flush=True)
