"""The protocol `objects://`, which behaves as S3 does through s3fs: flat keys, writes
that appear whole or not at all, no rename, cached listings, and an event loop that uses
a thread pool. Its objects are files under $OBJECT_STORE, so that ranks share them."""

import asyncio
import os
import secrets
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec
from fsspec.asyn import AsyncFileSystem
from fsspec.spec import AbstractBufferedFile

BUCKET = "objects://bucket"


def list_objects():
    """Their files, by key."""
    files = Path(os.environ["OBJECT_STORE"]).glob("bucket%2F*")
    return {unquote(file.name): file for file in files}


def _locate(key):
    return Path(os.environ["OBJECT_STORE"], quote(key, safe=""))


def upload(folder, url):
    for file in filter(Path.is_file, folder.rglob("*")):
        key = f"{url.removeprefix('objects://')}/{file.relative_to(folder)}"
        _locate(key).write_bytes(file.read_bytes())


def download(url, folder):
    prefix = url.removeprefix("objects://") + "/"
    folder.mkdir()
    for key, file in list_objects().items():
        if key.startswith(prefix):
            (folder / key.removeprefix(prefix)).write_bytes(file.read_bytes())
    return folder


class _File(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return self.fs.cat_file(self.path, start, end)

    def _upload_chunk(self, final=False):
        if final:
            self.fs.pipe_file(self.path, self.buffer.getvalue())
        return False


class ObjectStore(AsyncFileSystem):
    protocol = "objects"

    @staticmethod
    def serve(kind, key, action):
        """Each request passes through here, for tests to replace."""
        return action()

    async def _request(self, kind, key, action):
        if (bucket := key.partition("/")[0]) != "bucket":
            if ":" in bucket:
                raise ValueError(f"invalid bucket name {bucket!r}")
            raise FileNotFoundError(key)
        return await asyncio.to_thread(ObjectStore.serve, kind, key, action)

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    async def _ls(self, path, detail=True, **_):
        def list_below():
            found = {}
            for key, file in list_objects().items():
                if key.startswith(path + "/"):
                    name, slash, _ = key[len(path) + 1 :].partition("/")
                    status, kind = file.stat(), "directory" if slash else "file"
                    found[name] = {"name": f"{path}/{name}", "type": kind}
                    found[name] |= {"size": status.st_size, "ETag": status.st_mtime_ns}
            return list(found.values())

        path = self._strip_protocol(path)
        if (found := self.dircache.get(path)) is None:
            found = self.dircache[path] = await self._request("list", path, list_below)
        return found if detail else [each["name"] for each in found]

    async def _info(self, path, **_):
        if (path := self._strip_protocol(path)) == "bucket":
            return {"name": path, "type": "directory", "size": 0}
        for each in await self._ls(self._parent(path) or path):
            if each["name"] == path:
                return each
        raise FileNotFoundError(path)

    async def _cat_file(self, path, start=None, end=None, **_):
        key = self._strip_protocol(path)
        return await self._request(
            "get", key, lambda: _locate(key).read_bytes()[start:end]
        )

    async def _get_file(self, rpath, lpath, **_):
        Path(lpath).write_bytes(await self._cat_file(rpath))

    async def _put_object(self, path, read):
        def put():
            (part := _locate(secrets.token_hex())).write_bytes(read())
            part.replace(_locate(key))

        await self._request("put", key := self._strip_protocol(path), put)

    async def _pipe_file(self, path, value, **_):
        await self._put_object(path, lambda: value)

    async def _cp_file(self, path1, path2, **_):
        await self._put_object(path2, _locate(path1).read_bytes)

    async def _rm_file(self, path, **_):
        await self._request("delete", path, lambda: _locate(path).unlink(True))

    def _open(self, path, mode="rb", **options):
        return _File(self, path, mode, **options)


fsspec.register_implementation("objects", ObjectStore)
