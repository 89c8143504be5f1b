from . import analysis as analysis, nn as nn, plotting as plotting, selection as selection
from ._base.errors import (
    ContractError as ContractError,
    RefusalError as RefusalError,
    ScoreQuantError as ScoreQuantError,
    ScoreQuantWarning as ScoreQuantWarning,
)
from ._base.provenance import ScoreProvenance as ScoreProvenance
from ._base.status import Status as Status
from ._stats.moments import CellMoments as CellMoments
from ._stats.transform import (
    FisherTransform as FisherTransform,
    fisher_transform as fisher_transform,
)
from .analysis.simulation import Simulation as Simulation
from .analysis.templates import Templates as Templates
from .certificates.optimality import (
    CertificationConfig as CertificationConfig,
    PartitionCertificate as PartitionCertificate,
    certify_partition as certify_partition,
)
from .certificates.stability import (
    StabilityReport as StabilityReport,
    exchange_stability_report as exchange_stability_report,
)
from .criteria.base import Criterion as Criterion
from .criteria.determinant import (
    DOptimality as DOptimality,
    ProfiledDOptimality as ProfiledDOptimality,
)
from .criteria.spectrum import AOptimality as AOptimality, EOptimality as EOptimality
from .criteria.trace import NormalizedTrace as NormalizedTrace
from .estimator import ScoreQuantizer as ScoreQuantizer
from .providers.autodiff import AutodiffScore as AutodiffScore
from .providers.base import ScoreFunction as ScoreFunction, ScoreProvider as ScoreProvider
from .providers.classifier import (
    CentralDifferenceScore as CentralDifferenceScore,
    DensityRatioScore as DensityRatioScore,
    ratio_closure as ratio_closure,
    ratios_from_posteriors as ratios_from_posteriors,
)
from .providers.components import LinearComponentScore as LinearComponentScore
from .quantizers.quantizer import Quantizer as Quantizer
from .reports.fisher import (
    binned_fisher_information as binned_fisher_information,
    cell_moments as cell_moments,
    fisher_information as fisher_information,
    information_report as information_report,
)
from .reports.information import (
    InformationReport as InformationReport,
    ProfiledInformationReport as ProfiledInformationReport,
)
from .solvers.constraints import BinConstraints as BinConstraints
from .solvers.exchange.config import (
    DExchangeConfig as DExchangeConfig,
    MahalanobisLloydConfig as MahalanobisLloydConfig,
)
from .solvers.lloyd.config import KMeansConfig as KMeansConfig
from .solvers.scalar.config import ScalarDPConfig as ScalarDPConfig
from .solvers.soft.config import SoftVoronoiConfig as SoftVoronoiConfig
from .sources.multi_reference import MultiReferenceSample as MultiReferenceSample
from .sources.quadrature import (
    GaussLegendreConfig as GaussLegendreConfig,
    IntegrationSource as IntegrationSource,
)
from .sources.samples import ObservationSample as ObservationSample, ScoreSample as ScoreSample
from .sources.sharding import shard_rows as shard_rows
from .sources.streams.stream import ScoreStream as ScoreStream
from .tasks.api import fit_quantizer as fit_quantizer, optimize_partition as optimize_partition
from .tasks.bounds import (
    EfficientScoreBound as EfficientScoreBound,
    efficient_score_bound as efficient_score_bound,
    efficient_scores as efficient_scores,
)
from .tasks.multi_reference import MultiReferenceResult as MultiReferenceResult
from .tasks.results import PartitionResult as PartitionResult, QuantizerResult as QuantizerResult

__version__: str
