"""The rows of a file after validation, as the encoder takes them."""

from dataclasses import dataclass

import pyarrow as pa

from deca_ds.data.config import DataConfig
from deca_ds.data.labels import all_labels
from deca_ds.data.readers import Reader
from deca_ds.data.shapes import Shape


@dataclass(frozen=True)
class Validated:
    name: str
    config: DataConfig
    shape: Shape
    reader: Reader
    table: pa.Table
    #: Identifies the content of `table`.
    key: str

    def __len__(self) -> int:
        return self.table.num_rows

    def place(self, line: int) -> str:
        """Of an example."""
        return f"window {line}" if self.shape.kind == "text" else self.reader.place(line)

    @property
    def labels(self) -> list[str] | None:
        """This file's labels, sorted, under their names if names were given. None for other shapes."""
        return all_labels(
            [self.table["answer"].unique().to_pylist() if self.shape.kind == "labelled" else None]
        )
