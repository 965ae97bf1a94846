"""What all layers share. The records, keys and errors that cross between them are importable from here."""

from cachetune.core.errors import CacheMissError, CachetuneError, CannotTime, NoViableConfigError
from cachetune.core.guards import Guard
from cachetune.core.keys import Key, digest_of
from cachetune.core.records import Binary, ConfigFailure, Failure, FailureKind, Target, Trial, Tuning
from cachetune.core.settings import Settings
