"""What Lambley (2023) and Agapiou et al. (2017) prove about modes, computed."""

from .anderson import AndersonBound, anderson_bound, embedding_constant
from .consistency import Consistency, consistency
from .curves import RatioCurve, m_property, ratio_curve
from .evidence import Evidence, Verdict, assess
from .growth import Growth, probe_growth
from .maximisers import Family, maximising_family
from .regularity import Regularity, draw_regularity
from .shifts import Kakutani, kakutani, shift_log_density
from .uniform import Uniform

__all__ = [
    "AndersonBound",
    "Consistency",
    "Evidence",
    "Family",
    "Growth",
    "Kakutani",
    "RatioCurve",
    "Regularity",
    "Uniform",
    "Verdict",
    "anderson_bound",
    "assess",
    "consistency",
    "draw_regularity",
    "embedding_constant",
    "kakutani",
    "m_property",
    "maximising_family",
    "probe_growth",
    "ratio_curve",
    "shift_log_density",
]
