"""Copy each `static` folder of the source (scripts, style sheets and page templates) into the package."""

import shutil
from pathlib import Path

for copy in Path("odpo_kit").glob("*/static"):
    shutil.rmtree(copy)
for source in Path("nbs").glob("*/static"):
    shutil.copytree(source, Path("odpo_kit", source.relative_to("nbs")), ignore=shutil.ignore_patterns(".*"))
