"""What an entry of the invalidation log says. mypyc cannot compile a pydantic model."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from pannier_sidecar.cache.ports import COPIES_ONLY, Invalidation

Versions = dict[str, Annotated[int, Field(ge=0)]]


class Change(BaseModel):
    """Fields that this version does not know are ignored."""

    format: Literal[1]
    member: str
    namespace: str = ""
    keys: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    all: bool = False
    min_versions: Versions = Field(default_factory=dict)
    versions: Versions = Field(default_factory=dict)
    """The versions that Sets stored."""
    undeleted: tuple[str, ...] = ()
    """Those of the keys whose Cluster shard was away, so that their values are still there."""
    source: str = "api"
    relayed: bool = False
    spared_from: Annotated[int, Field(ge=0)] = 0
    set_may_land: bool = False
    prewarm: tuple[str, ...] = ()
    confirm: Literal["fleet", "regions"] | None = None
    """Who is to tell `member` that they have applied the log up to here."""

    @property
    def invalidation(self) -> Invalidation | None:
        if not (self.keys or self.tags or self.all):
            return None
        invalidation = Invalidation(self.namespace, self.keys, self.tags, self.all)
        invalidation.source, invalidation.member = self.source, self.member
        invalidation.relayed, invalidation.spared_from = self.relayed, self.spared_from
        invalidation.set_may_land = self.set_may_land
        invalidation.min_versions, invalidation.versions = self.min_versions, self.versions
        return invalidation

    def repetition(self, position: int) -> Invalidation | None:
        """The invalidation of the entry at `position`, to be run again where it may have been lost.

        It spares the originals that were written since. A write is no invalidation of an original,
        so the loss of one leaves the value before it.
        """
        if (invalidation := self.invalidation) is not None and not self.tags:
            is_write = self.source == "set" and not self.relayed
            invalidation.spared_from = COPIES_ONLY if is_write else self.spared_from or position
        return invalidation
