"""The checkpoint used when `regions.weights` names none."""

import logging
from pathlib import Path

from extract.base.errors import ExtractError
from extract.base.fetch import fetch
from extract.base.paths import cache_folder
from extract.regions.visual_genome.checkpoint import read_checkpoint

# MILVLG's conversion of the Caffe model behind the released 10-100 features. It has no
# published checksum.
FILE_NAME = "bua-caffe-frcn-r101-k10-100.pth"
HOME_PAGE = "https://github.com/MILVLG/bottom-up-attention.pytorch"
URL = (
    "https://awma1-my.sharepoint.com/:u:/g/personal/yuz_l0_tn/"
    "EaXvCC3WjtlLvvEfLr3oa8UBLA21tcLh4L8YLbYXl6jgjg?download=1"
)

# LXMERT's conversion. Its features differ from the default's, so it is offered and never assumed.
HUB_NAME, HUB_FILE = "unc-nlp/frcnn-vg-finetuned", "pytorch_model.bin"

logger = logging.getLogger(__name__)


def published_checkpoint() -> Path:
    path = cache_folder() / FILE_NAME
    if path.exists():
        return path
    logger.info("Downloading the Visual Genome detector to %s", path)
    # File-sharing sites answer a dead link with a web page: only a checkpoint enters the cache.
    unchecked = path.with_suffix(".unchecked")
    try:
        read_checkpoint(fetch(URL, unchecked))
        unchecked.replace(path)
    except (ExtractError, FileNotFoundError) as error:
        cause = f"{URL} sent something other than the checkpoint" if unchecked.exists() else error
        unchecked.unlink(missing_ok=True)
        if not path.exists():  # Otherwise another process has just put it there.
            raise ExtractError(
                f"could not download the Visual Genome detector: {cause}. Get {FILE_NAME} from "
                f"{HOME_PAGE} and pass --set regions.weights=FILE, or take the hub's other "
                f"conversion with --set regions.weights={HUB_NAME}; or use --preset light"
            ) from error
    return path
