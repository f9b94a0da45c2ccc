"""Each plugin, with settings that are quick on tiny models."""

from functools import partial

from avalanche_subspace import (
    ConsolidationPlugin,
    CurvaturePathPlugin,
    EOPCPlugin,
    ForgettingPlugin,
    GaussianHeadPlugin,
    GPMPlugin,
    HessianSpectrumPlugin,
    SubspaceProjectionPlugin,
    SubspaceProtectionPlugin,
)

PLUGINS = {
    "consolidation": partial(ConsolidationPlugin, samples=20),
    "Gaussian head": GaussianHeadPlugin,
    "attribution": partial(ForgettingPlugin, samples=8),
    "protection": partial(SubspaceProtectionPlugin, samples=20),
    "GPM": partial(GPMPlugin, samples=20),
    "path": partial(CurvaturePathPlugin, samples=20),
    "EOPC": partial(EOPCPlugin, epochs=1, switch_point=0.5, head_start="trained", progress=False),
    "projection": partial(SubspaceProjectionPlugin, "bulk", k=1, samples=20),
    "spectrum": partial(HessianSpectrumPlugin, k=1, every=100, samples=20, tolerance=0.3),
}
