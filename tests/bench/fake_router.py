"""Stands in for the `smg` executable. It keeps a session on one engine, and refuses a call without one."""

import argparse

import aiohttp
from aiohttp import web


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--worker-urls", nargs="+")
    parser.add_argument("--routing-key-headers")
    options, _ = parser.parse_known_args()
    urls, homes = options.worker_urls, {}

    async def workers(_):
        return web.json_response({"workers": [{"url": url, "is_healthy": True} for url in urls]})

    async def forward(request):
        session = request.headers[options.routing_key_headers] if request.method == "POST" else None
        url = homes.setdefault(session, urls[len(homes) % len(urls)])
        sent = {"data": await request.read(), "headers": {"content-type": "application/json"}}
        async with aiohttp.request(request.method, url + request.path, **sent) as reply:
            return web.Response(body=await reply.read(), status=reply.status, content_type=reply.content_type)

    app = web.Application()
    app.add_routes([web.get("/workers", workers), web.route("*", "/v1/{rest:.*}", forward)])
    web.run_app(app, host=options.host, port=options.port)


if __name__ == "__main__":
    main()
