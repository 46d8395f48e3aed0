import io.debezium.connector.sqlserver.Lsn;
import java.io.BufferedWriter;
import java.io.FileWriter;
import java.io.IOException;
import java.io.StringReader;
import java.io.Writer;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Properties;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.connector.sink2.Sink;
import org.apache.flink.api.connector.sink2.SinkWriter;
import org.apache.flink.cdc.connectors.base.config.JdbcSourceConfig;
import org.apache.flink.cdc.connectors.base.options.StartupOptions;
import org.apache.flink.cdc.connectors.base.source.meta.offset.Offset;
import org.apache.flink.cdc.connectors.sqlserver.source.SqlServerSourceBuilder.SqlServerIncrementalSource;
import org.apache.flink.cdc.connectors.sqlserver.source.config.SqlServerSourceConfig;
import org.apache.flink.cdc.connectors.sqlserver.source.config.SqlServerSourceConfigFactory;
import org.apache.flink.cdc.connectors.sqlserver.source.dialect.SqlServerDialect;
import org.apache.flink.cdc.connectors.sqlserver.source.offset.LsnFactory;
import org.apache.flink.cdc.connectors.sqlserver.source.offset.LsnOffset;
import org.apache.flink.cdc.debezium.JsonDebeziumDeserializationSchema;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/** A Flink job that writes the source's JSON to a file. See run-flink-cdc for the arguments. */
public class RunFlinkCdc {
    private static final String DEFAULTS = """
        chunk=8096
        parallelism.default=1
        pipeline.object-reuse=true
        execution.checkpointing.interval=3s
        restart-strategy.type=none
        jobmanager.bind-host=127.0.0.1
        taskmanager.bind-host=127.0.0.1
        rest.bind-address=127.0.0.1
        rest.address=127.0.0.1
        rest.bind-port=0
        debezium.database.encrypt=false
        debezium.poll.interval.ms=10
        """;

    /** The source can start only with a snapshot or at the log's end, so this says that the end is the start. */
    static class FromStart extends SqlServerDialect {
        FromStart(SqlServerSourceConfig config) {
            super(config);
        }

        @Override
        public Offset displayCurrentOffset(JdbcSourceConfig config) {
            Lsn first = Lsn.valueOf("00000000:00000000:0001");
            return new LsnOffset(first, first, null);
        }
    }

    /** The cluster is in this process, so all the sink's tasks share the file and the count. */
    static class Lines implements Sink<String>, SinkWriter<String> {
        static Writer file;
        static long left;
        static boolean flushEach;

        @Override
        @SuppressWarnings("deprecation")
        public SinkWriter<String> createWriter(InitContext context) {
            return this;
        }

        @Override
        public void write(String event, Context context) throws IOException {
            synchronized (Lines.class) {
                file.append(event).append('\n');
                if (--left == 0) {
                    file.close();
                    Runtime.getRuntime().halt(0);
                }
                if (flushEach) {
                    file.flush();
                }
            }
        }

        @Override
        public void flush(boolean last) throws IOException {
            file.flush();
        }

        @Override
        public void close() {}
    }

    private static SqlServerIncrementalSource<String> source(String[] args, Properties settings) {
        var debezium = new Properties();
        for (String key : settings.stringPropertyNames()) {
            if (key.startsWith("debezium.")) {
                debezium.put(key.substring("debezium.".length()), settings.remove(key));
            }
        }
        boolean streams = "start".equals(settings.remove("after"));
        var factory = new SqlServerSourceConfigFactory();
        factory.hostname("127.0.0.1")
                .port(Integer.parseInt(args[0]))
                .username("sa")
                .password("Password!")
                .databaseList(args[1])
                .tableList(args[4].split(","))
                .splitSize(Integer.parseInt((String) settings.remove("chunk")))
                .debeziumProperties(debezium)
                .startupOptions(streams ? StartupOptions.latest() : StartupOptions.initial());
        var dialect = streams ? new FromStart(factory.create(0)) : new SqlServerDialect(factory.create(0));
        return new SqlServerIncrementalSource<>(
                factory, new JsonDebeziumDeserializationSchema(), new LsnFactory(), dialect);
    }

    public static void main(String[] args) throws IOException {
        var settings = new Properties();
        settings.load(new StringReader(DEFAULTS));
        for (String setting : List.of(args).subList(5, args.length)) {
            String[] parts = setting.split("=", 2);
            settings.put(parts[0], parts[1]);
        }
        Lines.file = new BufferedWriter(new FileWriter(args[2], StandardCharsets.UTF_8), 1 << 16);
        Lines.left = Long.parseLong(args[3]);
        Lines.flushEach = "true".equals(settings.remove("flush"));
        var source = source(args, settings);
        var flink = new Configuration();
        settings.forEach((key, value) -> flink.setString((String) key, (String) value));
        var job = StreamExecutionEnvironment.createLocalEnvironment(flink);
        job.fromSource(source, WatermarkStrategy.noWatermarks(), "sqlserver-cdc").sinkTo(new Lines());
        try {
            job.execute();
        } catch (Exception cause) {
            cause.printStackTrace();
        }
        System.err.println("Flink CDC stopped early");
        Runtime.getRuntime().halt(1);
    }
}
