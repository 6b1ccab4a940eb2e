"""Write files as the kubelet writes a ConfigMap or a Secret."""

import os


def project(folder, files):
    """Each file is a link through `..data`, which is swapped for a link to the new version."""
    (version := folder / f"..{os.urandom(4).hex()}").mkdir()
    for name, text in files.items():
        (version / name).write_text(text)
    for name, target in {"..data": version.name, **{name: f"..data/{name}" for name in files}}.items():
        (link := folder / "..new").symlink_to(target)
        link.replace(folder / name)
