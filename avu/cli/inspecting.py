"""Commands that only read a model file."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import avu
from avu.cli.options import Decimal, Encoding, Function, Json, ModelFile, Retained, Sheet, TableFile
from avu.reports.escaping import write_csv
from avu.reports.strict_json import dumps
from avu.values.extras import require_extra


def show(path: ModelFile, as_json: Json = False) -> None:
    """Print the posterior, in the raw columns' units."""
    from avu.reports.terminal import text_table

    model = avu.load(path)
    posterior = model.posterior
    if as_json:
        summary = {
            "n_rows": model.n_rows,
            "kl_estimate": model.kl_estimate,
            "statistic": model.statistic,
        }
        print(dumps({**vars(posterior), **summary, "hash": model.receipts[-1].hash}))
        return
    rows = zip(posterior.names, posterior.mean, posterior.covariance.diagonal() ** 0.5, strict=True)
    print(f"{model.n_rows} rows; estimated KL to retraining {model.kl_estimate:.3g} nats.\n")
    print(
        text_table(
            [[name, f"{mean:.6g}", f"{sd:.3g}"] for name, mean, sd in rows],
            ("parameter", "mean", "sd"),
        )
    )


def predict(
    path: ModelFile,
    table: TableFile,
    level: Annotated[float, Option(help="The probability inside each interval.")] = 0.95,
    function: Function = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Print probabilities or means with intervals, as CSV."""
    frame = avu.load(path, function).predict(
        avu.read_table(table, decimal=decimal, encoding=encoding, sheet=sheet), level
    )
    if as_json:
        print(dumps(frame.to_dict("records")))
    else:
        write_csv(sys.stdout, [frame.columns, *frame.itertuples(index=False)])


def certify(
    path: ModelFile,
    retained: Retained,
    html: Annotated[Path | None, Option(help="Also write the report to this page.")] = None,
    function: Function = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Retrain on the remaining rows, and say how far the model is from that."""
    from avu.reports.terminal import certificates_table

    if html and html.resolve() in (path.resolve(), retained.resolve()):
        raise avu.InputError(f"--html would overwrite {html}; choose another name")
    result = avu.load(path, function).certify(
        avu.read_table(retained, decimal=decimal, encoding=encoding, sheet=sheet)
    )
    certificates = list(map(asdict, result.certificates))
    if html:
        result.save_html(html)
    if as_json:
        print(dumps({"kl": result.kl, "certificates": certificates}))
    else:
        label = "KL" if certificates[0]["kind"] == "exact" else "Estimated KL"
        print(f"{label} to retraining: {result.kl:.3g} nats.\n\n{certificates_table(certificates)}")
        print(
            "\nThe limit on an attacker covers one draw of the parameters, "
            "not their mean or predictions."
        )


def export(
    path: ModelFile,
    out: Annotated[Path, Option(help="The NetCDF file to write.")],
    function: Function = None,
    as_json: Json = False,
) -> None:
    """Write the posterior as ArviZ data."""
    if out.exists():
        raise avu.InputError(f"{out} exists; choose another --out")
    require_extra("netcdf", "h5netcdf", "writing NetCDF")
    data = avu.load(path, function).to_arviz()
    data.to_netcdf(out, engine="h5netcdf")
    sizes = {axis: data["posterior"].sizes[axis] for axis in ("chain", "draw")}
    message = f"Wrote {sizes['chain']} chains of {sizes['draw']} draws to {out}."
    print(dumps({"out": str(out), **sizes}) if as_json else message)


def verify(
    path: ModelFile,
    head: Annotated[
        str | None, Option(help="The hash on the latest receipt that you hold.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check that no receipt was edited, dropped or moved."""
    try:
        model = avu.load(path)
        latest = model.verify(head)
    except avu.VerificationError as error:
        if as_json:
            print(dumps({"ok": False, "problem": str(error)}))
        raise
    if as_json:
        print(dumps({"ok": True, "entries": len(model.receipts), "hash": latest}))
    else:
        print(
            f"The {len(model.receipts)} entries match one another and the model. Latest hash: "
            f"{latest}"
        )
    if head is None:
        print(
            "To rule out a log that was rewritten whole, pass the hash you hold with --head.",
            file=sys.stderr,
        )


def log(path: ModelFile, as_json: Json = False) -> None:
    """List the receipts."""
    from avu.reports.terminal import number, text_table

    receipts = avu.load(path).receipts
    if as_json:
        print(dumps(list(map(vars, receipts))))
        return
    rows = [
        [r.sequence, r.time, r.method, r.n_erased, r.n_rows, number(r.kl_estimate), r.hash]
        for r in receipts
    ]
    print(text_table(rows, ("entry", "time", "method", "erased", "rows", "KL estimate", "hash")))
