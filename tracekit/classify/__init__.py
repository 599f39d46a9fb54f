"""What each piece of GPU work is for, and a readable name for it."""

from tracekit.classify.custom import Rule, load_rules
from tracekit.classify.matching import categorize
from tracekit.classify.names import short_name
from tracekit.classify.rules import CATEGORIES

__all__ = ["CATEGORIES", "Rule", "categorize", "load_rules", "short_name"]
