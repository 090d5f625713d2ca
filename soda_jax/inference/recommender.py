"""Recommends from a finished run, in the user's item ids."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Int

from soda_jax.data.sequences import Sequences
from soda_jax.errors import SodaError, require
from soda_jax.inference.added_items import AddedItemRanker
from soda_jax.inference.eligibility import EligibilityResolver
from soda_jax.inference.explanations import Explainer
from soda_jax.inference.history import History, HistoryEncoder, HistoryLike
from soda_jax.inference.item_id_map import ItemIdMap
from soda_jax.inference.options import Options
from soda_jax.inference.popular_items import PopularItems
from soda_jax.inference.ranker import WIDE_BEAM as WIDE_BEAM
from soda_jax.inference.ranker import Ranker
from soda_jax.inference.request_runner import RequestRunner
from soda_jax.inference.results import Recommendations
from soda_jax.inference.similar_items import SimilarItems, get_similarity_table
from soda_jax.inference.stored_log import StoredLog
from soda_jax.inference.warm_up import compile_searches
from soda_jax.io.filesystem import PathLike
from soda_jax.retrieval.rescoring import fit_data_tables
from soda_jax.retrieval.scorers import ScorerFitInputs
from soda_jax.retrieval.searcher import Ranking, Searcher
from soda_jax.runs.changes import CatalogueChanges, load_changes, load_withdrawn_ids
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import create_run_catalogue, load_item_tables, load_items
from soda_jax.runs.model_files import load_model, load_rescorer
from soda_jax.runtime.mesh import Mesh


class Recommender:
    """A finished run, loaded for search.

    Args:
        run: The run directory, local or `gs://`.
        refit: Whether to use the run's refit on all events, if it has one.
        mesh_axes: Axis sizes, such as `{"fsdp": -1}`. By default, the batch is split.
        changes: Whether added and withdrawn items apply.

    Attributes:
        item_ids: The ids of all items, added ones last.
        titles: Titles by item id.
        beam: The beam width that the run was validated with.
        exclude_seen: Whether a request excludes its history's items unless it says otherwise.

    Raises:
        SodaError: If the run is unfinished or corrupt, or uses a class that is not imported.
    """

    def __init__(
        self,
        run: PathLike,
        refit: bool = True,
        mesh_axes: Mapping[str, int] | None = None,
        changes: bool = True,
    ):
        self.run, self.mesh_axes, root = run, mesh_axes, RunDirectory.from_location(run)
        self.directory = directory = root.get_serving_run() if refit else root
        model, rescorer = load_model(directory), load_rescorer(directory)
        items, tables = load_items(directory), load_item_tables(directory)
        catalogue = create_run_catalogue(directory, items, tables)
        applied = load_changes(directory) if changes else CatalogueChanges.create_empty()

        self.titles = ItemIdMap(items.item_ids + applied.item_ids, items.titles + applied.titles)
        manifest = directory.read_manifest()
        self.item_ids, self.beam = self.titles.ids, manifest.beam
        self.exclude_seen = manifest.exclude_seen
        self.history_encoder = HistoryEncoder(self.titles, manifest.event_types, manifest.end_time)
        self._is_original = directory is root and not applied.item_ids
        self._mesh, self._rescorer, self._vectors = Mesh.create(mesh_axes), rescorer, tables.vectors
        self._create_searcher = functools.partial(Searcher, model, catalogue, self._mesh)
        self.searcher = self._create_searcher(rescorer)
        self._added = None
        if applied.item_ids:
            self._added = AddedItemRanker(applied, model, catalogue, self._mesh, bool(rescorer))
        self._log = StoredLog(directory, manifest, applied)
        self._popular = PopularItems(
            tables, rescorer, self._log, self.searcher, self.beam, len(self.item_ids)
        )
        self._similar = SimilarItems(get_similarity_table(tables.vectors, model), applied.vectors)
        self._apply_withdrawals(applied.withdrawn)

    def _apply_withdrawals(self, withdrawn: Int[np.ndarray, " withdrawn"]) -> None:
        self._withdrawn, self.is_as_trained = withdrawn, self._is_original and not len(withdrawn)
        self.searcher = self.searcher.withdraw_items(withdrawn)
        self._ranker = Ranker(self.searcher, self._added, self.beam)
        self._resolver = EligibilityResolver(self.titles, self._log, self.searcher, withdrawn)
        self._explainer = Explainer(
            self._ranker, self._resolver, self._popular, self._rescorer, self.item_ids
        )

    def refresh_withdrawals(self) -> Recommender:
        """Return this recommender with the run's current withdrawals. It loads no model."""
        withdrawn_ids = load_withdrawn_ids(self.directory)
        indices = self.titles.get_indices(withdrawn_ids, "The run", skip_unknown=True)
        if np.array_equal(withdrawn := np.sort(np.array(indices, np.int32)), self._withdrawn):
            return self
        refreshed = copy.copy(self)
        refreshed._apply_withdrawals(withdrawn)
        return refreshed

    @property
    def searchers(self) -> list[Searcher]:
        """All that a request runs: `searcher`, and any for the added items."""
        added = self._added
        return [self.searcher, added.searcher] if added and added.searcher else [self.searcher]

    @classmethod
    def load_as_trained(
        cls, run: PathLike, mesh_axes: Mapping[str, int] | None = None
    ) -> Recommender:
        """Load the model and the items of the training split, which held-out events can score."""
        return cls(run, refit=False, mesh_axes=mesh_axes, changes=False)

    def create_fold_searcher(self) -> Searcher:
        """Return a searcher that gives each validation user the mixer fitted on the others."""
        if self._rescorer is None:
            return self.searcher
        rescorer = dataclasses.replace(self._rescorer, uses_folds=True)
        return self._create_searcher(rescorer).withdraw_items(self._withdrawn)

    def recount(self, events: Sequences) -> Searcher:
        """Fit the scorers that do not read the model again, keeping their weights.

        Args:
            events: Users' sequences of trained items.

        Returns:
            A searcher with the new tables. Neither the run nor `searcher` changes.
        """
        rescorer = self._rescorer
        if rescorer is None:
            return self.searcher
        content = self._vectors.content if self._vectors else None
        inputs = ScorerFitInputs(events, self.searcher.item_count, content, self._mesh)
        tables = fit_data_tables(rescorer.scorers, inputs)
        searcher = self._create_searcher(rescorer.replace_tables(tables))
        return searcher.withdraw_items(self._withdrawn)

    def recommend(
        self,
        histories: Iterable[HistoryLike],
        k: int = Options.k,
        exclude_seen: bool | None = Options.exclude_seen,
        users: Iterable[str] | None = None,
        temperature: float = Options.temperature,
        seed: int = Options.seed,
        *,
        allow: Sequence[str] | None = Options.allow,
        block: Sequence[str] = Options.block,
        skip_unknown: bool = Options.skip_unknown,
        filter: Sequence[str] = Options.filter,
        explain: bool = Options.explain,
    ) -> list[Recommendations]:
        """Recommend items for each history.

        Args:
            histories: For each user, item ids, oldest first, or a `History`.
            k, exclude_seen, temperature, seed, allow, block, skip_unknown, filter, explain: See
                `Options`.
            users: A user id for each history. It appears in errors, and selects the user token of
                a model that has one.

        Returns:
            `k` distinct items for each history, or fewer if no more are eligible.

        Raises:
            SodaError: If an option is invalid, an item id or an attribute is unknown, or a
                `History` is invalid.
        """
        options = Options(
            k, exclude_seen, temperature, seed, allow, block, skip_unknown, filter, explain
        )
        user_ids = itertools.repeat("") if users is None else map(str, users)
        return list(self.stream(zip(user_ids, histories, strict=users is not None), options))

    def stream(
        self, histories: Iterable[tuple[str, HistoryLike]], options: Options = Options()
    ) -> Iterator[Recommendations]:
        """Recommend for any number of histories, in bounded memory.

        Args:
            histories: Pairs of a user id and that user's item ids, oldest first, or `History`.
            options: They apply to every history.

        Yields:
            The recommendations for each pair, in order.

        Raises:
            SodaError: If an item id or an attribute is unknown, or a `History` is invalid.
        """
        runner = self._create_runner(options)
        for chunk in itertools.batched(histories, runner.chunk_size, strict=False):
            sequences = self.history_encoder.encode_histories(chunk, options.skip_unknown)
            yield from runner.recommend_chunk(sequences)

    def get_history(self, user: str, skip_unknown: bool = False) -> History:
        """Return a user's events in the run's log, with the columns that the model reads.

        Args:
            user: A user id.
            skip_unknown: Whether an unknown user has an empty history instead of being rejected.

        Raises:
            SodaError: If `user` is unknown, or the run has no log.
        """
        return self._log.get_history(str(user), skip_unknown)

    def recommend_users(
        self, users: Iterable[str] | None = None, options: Options = Options()
    ) -> Iterator[tuple[str, Recommendations]]:
        """Recommend for users of the run's log, as `stream` does for their `get_history`.

        Args:
            users: User ids; by default, all.
            options: They apply to every user. With `skip_unknown`, an unknown user gets popular
                items.

        Yields:
            Each user id and its recommendations, in order.

        Raises:
            SodaError: If a user, an item id or an attribute is unknown, or the run has no log.
        """
        require(not isinstance(users, str), "`users` is a string; give a list of user ids.")
        runner, offset = self._create_runner(options), 0
        user_ids = self._log.dataset.user_ids if users is None else map(str, users)
        for chunk in itertools.batched(user_ids, runner.chunk_size, strict=False):
            indices = np.arange(offset, offset + len(chunk))
            if users is not None:
                indices = self._log.find_users(chunk, options.skip_unknown)
            results = runner.recommend_chunk(self._log.select_histories(indices))
            yield from zip(chunk, results, strict=True)
            offset += len(chunk)

    def similar(self, item: str, options: Options = Options()) -> Recommendations:
        """Return the other items whose vectors have the highest cosine to an item's.

        Args:
            item: An item id. It may be added or withdrawn.
            options: `k`, `filter`, `allow` and `block` apply, and `skip_unknown` to those lists.

        Raises:
            SodaError: If an item id or an attribute is unknown, or the run has no item vectors.
        """
        (index,) = self.titles.get_indices([item], "The request")
        eligible = self._resolver.resolve_items(options)
        items, cosines = self._similar.find_neighbors(index, options.k, eligible)
        return Recommendations([self.item_ids[item] for item in items], cosines.tolist())

    def rank_sequences(self, histories: Sequences, options: Options = Options()) -> Ranking:
        """Run the search of `stream` on item indices, which follow `item_ids`.

        Returns:
            `min(options.k, len(item_ids))` ranks for each history, padded with -1 and -inf. An
            empty history has only padding.
        """
        return self._create_runner(options).rank_sequences(histories)

    def preload(self) -> None:
        """Load and index all that requests otherwise do on first use. The run may lack a log."""
        with contextlib.suppress(SodaError):  # Only the requests that need the log fail.
            self._log.preload()
        self._popular.select_top(1, self._resolver.available)
        self._similar.preload()

    def warm_up(self) -> None:
        """Switch to a server's batch shapes, and compile all of them.

        Afterwards no request with a `k` of at most 100 compiles anything, here or in another
        warmed-up `Recommender` of this model and these added items.
        """
        compile_searches(self.searchers, self.beam)

    def resolve_options(self, options: Options) -> Options:
        """Replace `exclude_seen=None` with the run's default."""
        if options.exclude_seen is not None:
            return options
        return dataclasses.replace(options, exclude_seen=self.exclude_seen)

    def _create_runner(self, options: Options) -> RequestRunner:
        eligible = self._resolver.resolve_items(options)
        parts = self._ranker, self._explainer, self._popular, self.item_ids
        return RequestRunner(self.resolve_options(options), eligible, *parts)
