"""Which of a store's views a model reads."""

import logging
from collections.abc import Mapping
from pathlib import Path

from captioner.models import ModelSettings
from captioner.models.interface import POOLED
from extract.base.errors import CaptionerError, SettingsError
from extract.base.settings import with_changes
from extract.store import VIEWS, ViewInfo

logger = logging.getLogger(__name__)


def with_usual_views(settings: ModelSettings, offered: Mapping[str, ViewInfo]) -> ModelSettings:
    """Where nobody named the views, the recipe's stand for the store's, if only one way fits."""
    wanted = settings.view_names
    by_kind = {kind: [name for name in offered if offered[name].kind == kind] for kind in VIEWS}
    chosen = tuple(
        by_kind[name][0] if name not in offered and len(by_kind.get(name, ())) == 1 else name
        for name in wanted
    )
    if len(offered) == len(by_kind["grid"]) == 1 and set(wanted) <= set(VIEWS):
        [(name, info)] = offered.items()
        chosen = (name, name + POOLED) if info.pooled and len(wanted) > 1 else (name,)
    if chosen == wanted or any(name.removesuffix(POOLED) not in offered for name in chosen):
        return settings
    alike = len(chosen) == len(wanted) and (
        chosen[-1].endswith(POOLED) or [offered[name].kind for name in chosen] == [*wanted]
    )
    logger.log(
        logging.INFO if alike else logging.WARNING,
        "the recipe reads %s; of this store, the model reads %s",
        *(" and ".join(wanted), " and ".join(chosen)),
    )
    return with_changes(settings, {"views": chosen if len(chosen) > 1 else chosen[0]})


def check_views(settings: ModelSettings, offered: Mapping[str, ViewInfo], store: Path) -> None:
    for name in settings.stored_views:
        if name not in offered:
            listed = ", ".join(f"{view} ({info.kind})" for view, info in offered.items())
            fact = f"{store}: has no {name} features; its views are {listed or 'none'}"
            if name in VIEWS:
                raise CaptionerError(
                    f"{fact}. Choose with --set model.views, or run `extract --views {name}`"
                )
            raise SettingsError(f"{fact}. Choose with --set model.views")
        if name + POOLED in settings.view_names and not offered[name].pooled:
            raise SettingsError(
                f"{store}: its {name} view has no pooled vectors; extract one with "
                f"--set {name}.pooled=true, or choose others with --set model.views"
            )
