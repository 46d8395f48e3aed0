//! Generated bindings: the imports once, then each role's exports on top of them.
#![allow(clippy::too_many_arguments)]

wit_bindgen::generate!({
    path: "wit",
    world: "lsnpipe:sdk/imports",
    inline: "package lsnpipe:sdk;
        world imports {
            import lsnpipe:plugin/host@1.1.0;
            import lsnpipe:plugin/state@1.1.0;
            import lsnpipe:plugin/http-client@1.1.0;
            import lsnpipe:plugin/console@1.1.0;
            import lsnpipe:plugin/sql@1.1.0;
            import lsnpipe:plugin/kafka@1.1.0;
            import lsnpipe:plugin/parquet@1.1.0;
            import lsnpipe:plugin/objects@1.1.0;
            import lsnpipe:plugin/catalog@1.1.0;
        }",
    generate_all,
    additional_derives: [PartialEq],
});

pub mod filter {
    wit_bindgen::generate!({
        path: "wit",
        world: "filter-plugin",
        pub_export_macro: true,
        export_macro_name: "export_filter",
        with: {
            "lsnpipe:plugin/events@1.1.0": crate::wit::events,
            "lsnpipe:plugin/host@1.1.0": crate::wit::host,
            "lsnpipe:plugin/http-client@1.1.0": crate::wit::http_client,
            "lsnpipe:plugin/state@1.1.0": crate::wit::state,
        },
    });
}

pub mod transform {
    wit_bindgen::generate!({
        path: "wit",
        world: "transform-plugin",
        pub_export_macro: true,
        export_macro_name: "export_transform",
        with: {
            "lsnpipe:plugin/events@1.1.0": crate::wit::events,
            "lsnpipe:plugin/host@1.1.0": crate::wit::host,
            "lsnpipe:plugin/http-client@1.1.0": crate::wit::http_client,
            "lsnpipe:plugin/state@1.1.0": crate::wit::state,
        },
    });
}

pub mod deserializer {
    wit_bindgen::generate!({
        path: "wit",
        world: "deserializer-plugin",
        pub_export_macro: true,
        export_macro_name: "export_deserializer",
        with: {
            "lsnpipe:plugin/events@1.1.0": crate::wit::events,
            "lsnpipe:plugin/host@1.1.0": crate::wit::host,
            "lsnpipe:plugin/http-client@1.1.0": crate::wit::http_client,
            "lsnpipe:plugin/messages@1.1.0": crate::wit::messages,
        },
    });
}

pub mod sink {
    wit_bindgen::generate!({
        path: "wit",
        world: "sink-plugin",
        pub_export_macro: true,
        export_macro_name: "export_sink",
        with: {
            "lsnpipe:plugin/events@1.1.0": crate::wit::events,
            "lsnpipe:plugin/host@1.1.0": crate::wit::host,
            "lsnpipe:plugin/http-client@1.1.0": crate::wit::http_client,
            "lsnpipe:plugin/messages@1.1.0": crate::wit::messages,
            "lsnpipe:plugin/console@1.1.0": crate::wit::console,
            "lsnpipe:plugin/sql@1.1.0": crate::wit::sql,
            "lsnpipe:plugin/kafka@1.1.0": crate::wit::kafka,
            "lsnpipe:plugin/parquet@1.1.0": crate::wit::parquet,
            "lsnpipe:plugin/objects@1.1.0": crate::wit::objects,
            "lsnpipe:plugin/catalog@1.1.0": crate::wit::catalog,
        },
    });
}

pub mod inspect {
    wit_bindgen::generate!({
        path: "wit",
        world: "inspect-export",
        pub_export_macro: true,
        export_macro_name: "export_inspect",
        with: { "lsnpipe:plugin/events@1.1.0": crate::wit::events },
    });
}

pub mod sweep {
    wit_bindgen::generate!({
        path: "wit",
        world: "sweep-export",
        pub_export_macro: true,
        export_macro_name: "export_sweep",
        with: { "lsnpipe:plugin/events@1.1.0": crate::wit::events },
    });
}

pub mod idle {
    wit_bindgen::generate!({
        path: "wit",
        world: "idle-export",
        pub_export_macro: true,
        export_macro_name: "export_idle",
        with: { "lsnpipe:plugin/events@1.1.0": crate::wit::events },
    });
}

pub mod pace {
    wit_bindgen::generate!({
        path: "wit",
        world: "pace-export",
        pub_export_macro: true,
        export_macro_name: "export_pace",
        with: { "lsnpipe:plugin/events@1.1.0": crate::wit::events },
    });
}
