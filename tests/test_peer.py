"""Side by side with `data-selection`, the DSIR authors' package."""

import numpy as np
import pytest
from helpers import ASTRONOMY, CONTRACTS, POOL, lines_in, table_in

import dsir

peer = pytest.importorskip("data_selection", reason="needs the `peers` extra")


@pytest.mark.parametrize(
    ("ngrams", "buckets", "shares"),
    [(2, 10_000, None), (3, 997, [0.75, 0.25]), (2, 3, None)],
    ids=["defaults", "separate targets", "the fit stops early"],
)
def test_reference_features_pick_the_packages_rows(tmp_path, tiny_units, ngrams, buckets, shares):
    pool, targets = sorted(map(str, POOL.iterdir())), [str(CONTRACTS), str(ASTRONOMY)]
    options = {"separate_targets": bool(shares), "target_proportions": shares, "num_proc": 1}
    theirs = peer.HashedNgramDSIR(
        pool, targets, tmp_path / "cache", ngrams=ngrams, num_buckets=buckets, **options
    )
    theirs.fit_importance_estimator()
    theirs.compute_importance_weights()
    theirs.resample(tmp_path / "theirs", 200, tmp_path / "moved", top_k=True)

    target = dict(zip(targets, shares, strict=True)) if shares else targets
    shape = {"features": "reference", "ngrams": ngrams, "buckets": buckets}
    dsir.select(pool, target=target, out=tmp_path / "ours", docs=200, top_k=True, quiet=True, **shape)
    np.testing.assert_allclose(
        np.load(tmp_path / "ours/model.npz")["tables"].squeeze(), theirs.log_diff, atol=1e-12
    )
    assert lines_in(tmp_path / "ours/data") == lines_in(tmp_path / "theirs")
    for entry in table_in(tmp_path / "ours/index"):
        weights = np.load(tmp_path / f"cache/log_importance_weights/{pool.index(entry['source'])}.npy")
        assert entry["log_weight"] == pytest.approx(np.atleast_1d(weights[entry["row"]])[entry["target"]])
